// The end of a step: the optimizer's update, and the move to the next batch.
//
// The two may share a launch, so neither writes what the other reads: an overflow is noted in
// run->overflowed, and only the next step's `prepare_update` turns it into run->diverged.
#pragma once

#include "common.cuh"
#include "rowwise.cuh"

// Binds a program to one batch, from a kernel's arguments: that needs no copy from the host.
//
// It also stands between another library's kernels and a first job that loads its weights early.
template <class... Addresses>
INLINE void begin_batch(int64 record, int64 rows, Addresses... sources) {
  if (threadIdx.x == 0) {
    Run* run = reinterpret_cast<Run*>(record);
    run->rows = run->batch_size = run->dataset_rows = rows;
    int source = 0;
    ((run->sources[source++] = sources), ...);
  }
}

// Moves copies of the two records to the next batch.
template <bool kCountsDraws>
INLINE void move_on(Run& run, Counters& counters) {
  counters.step += kTrains;
  counters.draws += kCountsDraws;
  run.position += run.rows;
  if (run.position == run.dataset_rows) {
    run.position = 0;
    counters.epoch += run.shuffle;
  }
  run.rows = min(run.batch_size, run.dataset_rows - run.position);
}

// Calls work(run, counters, rows) with the records as they will be in the next training step.
template <class Work>
INLINE void for_next_batch(const Run* run, const Counters* counters, Work work) {
  Run next_run = *run;
  Counters next_counters = *counters;
  move_on<true>(next_run, next_counters);
  work(&next_run, &next_counters, static_cast<int>(next_run.rows));
}

// What is the same for all weights in one update.
struct alignas(16) Coefficients {
  Real values[kCoefficients];
};

// What the jobs of a step's last launch read instead of the record, which `advance` is changing.
struct Prepared {
  int64 rows;  // first, as in `Run`
  Coefficients coefficients;
};

// formula(step, settings, coefficients) works in float64.
template <class Formula>
INLINE void prepare_update(Run* run, const Counters* counters, Prepared* prepared,
                           Formula formula) {
  if (threadIdx.x == 0) {
    prepared->rows = run->rows;
    formula(static_cast<double>(counters->step), run->settings, prepared->coefficients.values);
    if (run->overflowed) {
      run->diverged = 1;
    }
  }
}

INLINE void store_rounded(decltype(nullptr), int64, const Vec4<Real>&) {}

template <class Rounded>
INLINE void store_rounded(Rounded* rounded, int64 offset, const Vec4<Real>& vec4) {
  store_vec4(rounded + offset, vec4);
}

// A sink (see dense.cuh) that updates the weights. `rounded` is their bfloat16 copy, or nullptr.
// rule(weight&, gradient, is_bias, state&, coefficients) returns whether it overflowed.
template <int kStateSize, class Rounded, class Rule>
INLINE auto updating_sink(Run* run, const Prepared* prepared, Real* weights, Real* optimizer_state,
                          int64 state_stride, Rounded rounded, int64 first_bias, Rule rule) {
  return [=](int64 offset) {
    const Vec4<Real> old_weight = load_fresh_vec4(weights + offset);
    Vec4<Real> old_state[kStateSize + 1];  // one more, since an array cannot be empty
#pragma unroll
    for (int m = 0; m < kStateSize; ++m) {
      old_state[m] = load_fresh_vec4(optimizer_state + m * state_stride + offset);
    }
    return [=] {
      const int64 diverged = run->diverged;  // tested only later, so that nothing waits for it
      const Coefficients coefficients = prepared->coefficients;
      return [=](const Vec4<Real>& gradient) {
        if (diverged) {
          return;
        }
        Vec4<Real> weight = old_weight;
        Real state[4][kStateSize + 1];
        bool overflowed = false;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
#pragma unroll
          for (int m = 0; m < kStateSize; ++m) {
            state[i][m] = old_state[m][i];
          }
          overflowed |=
              rule(weight[i], gradient[i], offset >= first_bias, state[i], coefficients.values);
        }
        if (overflowed) {
          run->overflowed = 1;
        }
        store_vec4(weights + offset, weight);
        store_rounded(rounded, offset, weight);
#pragma unroll
        for (int m = 0; m < kStateSize; ++m) {
          store_vec4(optimizer_state + m * state_stride + offset,
                     make_vec4([&](int i) { return state[i][m]; }));
        }
      };
    };
  };
}

// All trained parameters as one array of `size`.
template <class Sink>
INLINE void update(Block block, const Real* gradients, int64 size, Sink sink) {
#pragma unroll 1
  for (int64 offset = 4 * block.thread(); offset < size; offset += 4 * block.threads()) {
    const auto finish = sink(offset)();
    finish(load_vec4(gradients + offset));
  }
}

template <class Rounded>
INLINE void round_weights(Block block, const Real* weights, Rounded* rounded, int64 size) {
  for (int64 offset = 4 * block.thread(); offset < size; offset += 4 * block.threads()) {
    store_vec4(rounded + offset, load_vec4(weights + offset));
  }
}

// One thread's work, as is the next. `now` and `time` are copies of the two records.
template <bool kCountsDraws>
INLINE void store_next_position(Run* run, Counters* counters, Run& now, Counters time) {
  move_on<kCountsDraws>(now, time);
  run->steps = now.steps + 1;
  run->position = now.position;
  run->rows = now.rows;
  *counters = time;
}

// `now` has moved on.
INLINE void count_batch(Run* run, Totals* history, const Run& now, Totals batch) {
  Totals totals{now.loss + batch.loss, now.weight_sum + batch.weight_sum, now.hits + batch.hits};
  if (now.position == 0) {
    history[now.passes % kHistoryLength] = totals;
    totals = {};
    run->passes = now.passes + 1;
  }
  run->loss = totals.loss;
  run->weight_sum = totals.weight_sum;
  run->hits = totals.hits;
}

template <bool kCountsDraws>
INLINE void advance(Run* run, Counters* counters, Totals* history, const double2* losses,
                    int loss_warps, const double* weight_sums) {
  // Read before the sums, so that all the loads are in flight together.
  Run now = *run;
  const Counters time = *counters;
  double2 batch{};
#pragma unroll 8
  for (int index = threadIdx.x; index < loss_warps; index += kThreads) {
    batch = {batch.x + losses[index].x, batch.y + losses[index].y};
  }
  const double weight_sum = batch_weight_sum(now.rows, weight_sums);
  batch = sum_block(batch);
  if (threadIdx.x == 0 && !now.diverged) {
    store_next_position<kCountsDraws>(run, counters, now, time);
    count_batch(run, history, now, {batch.x, weight_sum, batch.y});
  }
}
