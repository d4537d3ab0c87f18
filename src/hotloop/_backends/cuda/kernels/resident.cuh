// The resident plan's helpers: one block trains a whole network as a fused region, many steps a
// launch. A sweep is a grid of such blocks.
//
// The weights and the records live in shared memory. The optimizer's state lives in the registers
// of the thread that computes the weight's gradient, so a gradient is never stored.
#pragma once

#include "fused.cuh"
#include "step.cuh"

template <class Record>
INLINE void copy_record(Record* destination, const Record* source) {
  if (threadIdx.x < sizeof(Record) / sizeof(int64)) {
    reinterpret_cast<int64*>(destination)[threadIdx.x] =
        reinterpret_cast<const int64*>(source)[threadIdx.x];
  }
}

// The small serial jobs go to the last threads, since a small batch leaves those without rows.
INLINE int thread_from_end() {
  return kThreads - 1 - threadIdx.x;
}

template <class Source>
INLINE void prefetch_row(Source source, uint32 index) {
  constexpr int kBytes = Source::kWidth * sizeof(*source.data);
  const uint64 row = reinterpret_cast<uint64>(source.row(index));
#pragma unroll 4
  for (int offset = 0; offset < kBytes - 1; offset += 32) {
    prefetch_to_l1(row + offset);
  }
  prefetch_to_l1(row + kBytes - 1);
}

// Computes a batch's row indices, and prefetches the rows. Any past a short batch repeat its last.
template <int kCapacity, class... Sources>
INLINE void compute_row_indices(const Run* run, const Counters* counters, uint32* order,
                                Sources... sources) {
#pragma unroll 1
  for (int row = thread_from_end(); row < kCapacity; row += kThreads) {
    const uint32 index = order[row] = BatchOrder(run, counters)[min(row, int(run->rows) - 1)];
    (prefetch_row(sources, index), ...);
  }
}

template <int kCapacity, class... Sources>
INLINE void compute_next_row_indices(const Run* run, const Counters* counters, uint32* order,
                                     Sources... sources) {
  if (thread_from_end() < kCapacity) {
    for_next_batch(run, counters, [&](const Run* next_run, const Counters* next_counters, int) {
      compute_row_indices<kCapacity>(next_run, next_counters, order, sources...);
    });
  }
}

// Each warp computes the whole weight sum, which is faster than a barrier.
INLINE double warp_weight_sum(const Run* run, const uint32* order, int source) {
  return sum_lanes<kWarp>(partial_weight_sum(run, order, source, threadIdx.x % kWarp, kWarp));
}

// Volatile, or else the load would take in neighbouring fields, which other threads write.
INLINE bool has_diverged(const volatile Run* run) {
  return run->diverged;
}

INLINE void chip_advance(Run* run, Counters* counters) {
  if (thread_from_end() == 0) {
    Run now = *run;
    store_next_position<true>(run, counters, now, *counters);
  }
}

// After a step's last barrier, since the next step needs none of it.
template <int kRowTiles>
INLINE void chip_count(Run* run, Totals* history, const double2* by_warp, double weight_sum,
                       bool overflowed) {
  if (thread_from_end() == 0) {
    Totals batch{0, weight_sum, 0};
#pragma unroll
    for (int warp = 0; warp < kRowTiles; ++warp) {
      batch.loss += by_warp[warp].x;
      batch.hits += by_warp[warp].y;
    }
    count_batch(run, history, *run, batch);
    run->overflowed = overflowed;
  }
}

// An update's coefficients take one thread microseconds, so each of `kSteps` threads computes those
// of one coming step. They are ready after the next barrier.
template <int kSteps, class Formula>
INLINE void prepare_updates(int step, const Run* run, const Counters* counters, Coefficients* table,
                            Formula formula) {
  if (step % kSteps == 0 && thread_from_end() < kSteps) {
    formula(static_cast<double>(counters->step + thread_from_end()), run->settings,
            table[thread_from_end()].values);
  }
}

// A parameter's place in the model's storage.
struct ParameterStorage {
  Real* weights;
  Real* optimizer_state;
  int64 state_stride;
};

// A weight's exact values, from the matmuls' copy or else from the registers.
template <class T>
INLINE Fragment<Real> exact_weight(const Fragment<T>& weight, const Fragment<Real>& /* kept */) {
  return converted<Real>(weight);
}

#if CAPABILITY >= 80
INLINE Fragment<Real> exact_weight(const Fragment<Bfloat16>&, const Fragment<Real>& kept) {
  return kept;
}
#endif

// `converted`, without its test for NaN.
template <class T>
INLINE Fragment<T> from_finite(const Fragment<Real>& weight) {
  return converted<T>(weight);
}

template <>
INLINE Fragment<ExactTf32> from_finite(const Fragment<Real>& weight) {
  Fragment<ExactTf32> fragment;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    fragment.at(i / 4, i % 4) = ExactTf32::raised(weight.at(i / 4, i % 4));
  }
  return fragment;
}

// The optimizer's state for a warp's part of a weight, which `Gradient` (a `LayerGradient`) says.
// State arrays have one more element, since an array cannot be empty.
template <class Gradient, class T, int kStateSize>
class ResidentWeight {
 public:
  INLINE ResidentWeight(ChipMatrix<T, Gradient::kInputs> chip, ParameterStorage storage)
      : chip_(chip) {
    Gradient::for_own_fragments([&](int m, int n, int down, int across) {
      const auto read = [&](Real* data) {
        return read_fragment<Real>(Matrix{data}, Gradient::kOutputs, {kFragmentSize * down},
                                   across);
      };
      kept_[m][n] = read(storage.weights);
      chip_.store(down, across, converted<T>(kept_[m][n]));
#pragma unroll
      for (int slot = 0; slot < kStateSize; ++slot) {
        state_[m][n][slot] = read(storage.optimizer_state + slot * storage.state_stride);
      }
    });
  }

  INLINE void save(ParameterStorage storage) const {
    Gradient::for_own_fragments([&](int m, int n, int down, int across) {
      const auto write = [&](const Fragment<Real>& fragment, Real* data) {
        write_fragment(fragment, Matrix{data}, Gradient::kOutputs, {kFragmentSize * down}, across);
      };
      write(exact_weight(chip_.template load<false>(down, across), kept_[m][n]), storage.weights);
#pragma unroll
      for (int slot = 0; slot < kStateSize; ++slot) {
        write(state_[m][n][slot], storage.optimizer_state + slot * storage.state_stride);
      }
    });
  }

  // Applies `rule`, as `updating_sink` does. Returns whether any weight overflowed.
  template <class Rule>
  INLINE bool update(const Gradient& gradient, const Coefficients& coefficients, Rule rule) {
    bool overflowed = false;
    Gradient::for_own_fragments([&](int m, int n, int down, int across) {
      Fragment<Real> weight = exact_weight(chip_.template load<false>(down, across), kept_[m][n]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = i / 4;
        const int column = i % 4;
        // A constant, which spares a narrow weight some work.
        if (row < Gradient::kOutputs && column < Gradient::kInputs) {
          Real state[kStateSize + 1];
#pragma unroll
          for (int slot = 0; slot < kStateSize; ++slot) {
            state[slot] = state_[m][n][slot].at(row, column);
          }
          overflowed |= rule(weight.at(row, column), gradient.sums[m][n].at(row, column), 0, state,
                             coefficients.values);
#pragma unroll
          for (int slot = 0; slot < kStateSize; ++slot) {
            state_[m][n][slot].at(row, column) = state[slot];
          }
        }
      }
      kept_[m][n] = weight;
      chip_.store(down, across, from_finite<T>(weight));
    });
    return overflowed;
  }

 private:
  using Matrix = Rows<Real, Gradient::kInputs>;

  ChipMatrix<T, Gradient::kInputs> chip_;
  Fragment<Real> kept_[Gradient::kDown][Gradient::kAcross] = {};  // only bfloat16 ever reads it
  Fragment<Real> state_[Gradient::kDown][Gradient::kAcross][kStateSize + 1] = {};
};

// The same for a bias. The model's storage pads it with zeros to more than a whole fragment.
template <class Gradient, class Bias, int kStateSize>
class ResidentBias {
 public:
  INLINE ResidentBias(Bias chip, ParameterStorage storage) : chip_(chip) {
    Gradient::for_own_biases([&](int m, int output) {
      chip_.set(output, storage.weights[output]);
#pragma unroll
      for (int slot = 0; slot < kStateSize; ++slot) {
        state_[m][slot] = storage.optimizer_state[slot * storage.state_stride + output];
      }
    });
  }

  INLINE void save(ParameterStorage storage) const {
    Gradient::for_own_biases([&](int m, int output) {
      storage.weights[output] = chip_.get(output);
#pragma unroll
      for (int slot = 0; slot < kStateSize; ++slot) {
        storage.optimizer_state[slot * storage.state_stride + output] = state_[m][slot];
      }
    });
  }

  template <class Rule>
  INLINE bool update(const Gradient& gradient, const Coefficients& coefficients, Rule rule) {
    bool overflowed = false;
    Real totals[Gradient::kDown];
    gradient.total_biases(totals);
    Gradient::for_own_biases([&](int m, int output) {
      Real value = chip_.get(output);
      overflowed |= rule(value, totals[m], 1, state_[m], coefficients.values);
      chip_.set(output, value);
    });
    return overflowed;
  }

 private:
  Bias chip_;
  Real state_[Gradient::kDown][kStateSize + 1] = {};
};
