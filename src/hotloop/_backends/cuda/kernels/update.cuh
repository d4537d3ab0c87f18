// Where gradients go: to memory, or into the optimizer's update.
//
// A sink takes a gradient in three calls, so that loads start early: sink(offset)()(vec4). The
// first may come before the previous kernel has ended, the second before the sum is ready.
//
// An update may share a launch with `advance`, so neither writes what the other reads: an overflow
// is noted in run->overflowed, and only the next step's `prepare_update` turns it into
// run->diverged.
#pragma once

#include "common.cuh"
#include "loss_scale.cuh"

INLINE auto storing_sink(Real* gradient) {
  return [=](int64 offset) {
    return [=] { return [=](const Vec4<Real>& vec4) { store_vec4(gradient + offset, vec4); }; };
  };
}

// What is the same for all the weights of one rule in one update.
struct alignas(16) Coefficients {
  Real values[kCoefficients];
};

// What the jobs of a step's last launch read instead of the record, which `advance` is changing.
struct Prepared {
  int64 rows;    // first, as in `Run`
  Real unscale;  // 1 over the loss scale, if there is one
  Coefficients by_rule[kRules];
};

// formula(step, rates, settings, by_rule) works in float64.
template <class Formula>
INLINE void compute_coefficients(const Run* run, int64 step, Coefficients* by_rule,
                                 Formula formula) {
  const double* rates = nullptr;
  if constexpr (kRates > 0) {
    const int64 row = min((step - run->rate_origin) >> run->rate_shift, run->rate_rows - 1);
    rates = reinterpret_cast<const double*>(run->rates) + row * kRates;
  }
  formula(static_cast<double>(step), rates, run->settings, by_rule);
}

template <class Formula>
INLINE void prepare_update(Run* run, const Counters* counters, Prepared* prepared,
                           Formula formula) {
  if (threadIdx.x == 0) {
    prepared->rows = run->rows;
    if constexpr (SCALES_LOSS) {
      prepared->unscale = 1 / loss_scale(run, counters);
    }
    compute_coefficients(run, counters->step, prepared->by_rule, formula);
    if (run->overflowed) {
      run->diverged = 1;
    }
  }
}

// Updates one weight, in every plan. state(slot) gives a reference to a value of its optimizer
// state. Returns whether it overflowed.
template <int kStateSize, class Rule, class State>
INLINE bool apply_rule(Rule rule, const Coefficients& coefficients, Real& weight, Real gradient,
                       State state) {
  Real values[kStateSize + 1];  // one more, since an array cannot be empty
#pragma unroll
  for (int slot = 0; slot < kStateSize; ++slot) {
    values[slot] = state(slot);
  }
  const bool overflowed = rule(weight, gradient, values, coefficients.values);
#pragma unroll
  for (int slot = 0; slot < kStateSize; ++slot) {
    state(slot) = values[slot];
  }
  return overflowed;
}

INLINE void store_rounded(decltype(nullptr), int64, const Vec4<Real>&) {}

template <class Rounded>
INLINE void store_rounded(Rounded* rounded, int64 offset, const Vec4<Real>& vec4) {
  if (rounded) {
    store_vec4(rounded + offset, vec4);
  }
}

// `rounded` is the weights' copy in half precision, or null.
template <int kStateSize, class Rounded, class Rule>
INLINE auto updating_sink(Run* run, const Coefficients* prepared, Real* weights,
                          Real* optimizer_state, int64 state_stride, Rounded rounded, Rule rule) {
  return [=](int64 offset) {
    const Vec4<Real> old_weight = load_fresh_vec4(weights + offset);
    Vec4<Real> old_state[kStateSize + 1];
#pragma unroll
    for (int slot = 0; slot < kStateSize; ++slot) {
      old_state[slot] = load_fresh_vec4(optimizer_state + slot * state_stride + offset);
    }
    return [=] {
      const int64 diverged = run->diverged;  // tested only later, so that nothing waits for it
      const Coefficients coefficients = *prepared;
      return [=](const Vec4<Real>& gradient) {
        if (diverged) {
          return;
        }
        Vec4<Real> weight = old_weight;
        Vec4<Real> state[kStateSize + 1];
#pragma unroll
        for (int slot = 0; slot < kStateSize; ++slot) {
          state[slot] = old_state[slot];
        }
        bool overflowed = false;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          overflowed |= apply_rule<kStateSize>(rule, coefficients, weight[i], gradient[i],
                                               [&](int slot) -> Real& { return state[slot][i]; });
        }
        if (overflowed) {
          run->overflowed = 1;
        }
        store_vec4(weights + offset, weight);
        store_rounded(rounded, offset, weight);
#pragma unroll
        for (int slot = 0; slot < kStateSize; ++slot) {
          store_vec4(optimizer_state + slot * state_stride + offset, state[slot]);
        }
      };
    };
  };
}

// Hands value(offset) to the sink, for each vec4 of an array of `size`.
template <class Value, class Sink>
INLINE void fill_sink(Block block, int64 size, Value value, Sink sink) {
#pragma unroll 1
  for (int64 offset = 4 * block.thread(); offset < size; offset += 4 * block.threads()) {
    const auto finish = sink(offset)();
    finish(value(offset));
  }
}

// Neighbouring parameters, as one array.
template <class Sink>
INLINE void update(Block block, const Real* gradients, int64 size, Sink sink) {
  fill_sink(block, size, [&](int64 offset) { return load_vec4(gradients + offset); }, sink);
}

// The same for gradients that have the loss scale.
template <bool kStoresGradients, class Sink>
INLINE void unscale_and_update(Block block, Real* gradients, int64 size, Sink sink, Real unscale) {
  const auto true_gradient = [&](int64 offset) {
    const Vec4<Real> scaled = load_vec4(gradients + offset);
    const Vec4<Real> vec4 = make_vec4([&](int i) { return scaled[i] * unscale; });
    if constexpr (kStoresGradients) {
      store_vec4(gradients + offset, vec4);
    }
    return vec4;
  };
  fill_sink(block, size, true_gradient, sink);
}

// Leaves a part of a squared norm for each block.
INLINE void sum_squares(Block block, const Real* gradients, int64 size, double* parts) {
  double own = 0;
#pragma unroll 4
  for (int64 offset = 4 * block.thread(); offset < size; offset += 4 * block.threads()) {
    const Vec4<Real> vec4 = load_vec4(gradients + offset);
    own += vec4[0] * vec4[0] + vec4[1] * vec4[1] + vec4[2] * vec4[2] + vec4[3] * vec4[3];
  }
  const double total = sum_block({own, 0}).x;
  if (threadIdx.x == 0) {
    parts[block.index] = total;
  }
}

INLINE double total_of_parts(const double* parts, int count) {
  return combine_parts(parts, count, 0.0, [](double a, double b) { return a + b; });
}

INLINE Real squared_norm(const double* parts, int count, double unscale = 1) {
  return total_of_parts(parts, count) * (unscale * unscale);
}

template <class Rounded>
INLINE void round_weights(Block block, const Real* weights, Rounded* rounded, int64 size) {
  for (int64 offset = 4 * block.thread(); offset < size; offset += 4 * block.threads()) {
    store_vec4(rounded + offset, load_vec4(weights + offset));
  }
}
