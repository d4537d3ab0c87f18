// Jobs that look at whole rows: their sums and maxima, and the losses.
//
// A loss returns its thread's (loss, hits). `report_loss` leaves one such pair for each warp, which
// `advance` sums. It sets run->diverged itself, so that the update need not wait for that sum.
#pragma once

#include "common.cuh"
#include "loss_scale.cuh"
#include "pointwise.cuh"
#include "random.cuh"

// Stands in for an operand that a job does not have.
struct Absent {
  INLINE Vec4<Real> load(int, int) const { return {{1, 1, 1, 1}}; }
  INLINE Real first(int) const { return 1; }
  INLINE void store(int, int, const Vec4<Real>&) const {}
};

// An operand of width 1 whose value for a row is first(row).
template <class First>
struct ComputedColumn {
  First first;
};

// From flat rows with a column for each pixel.
template <class Labels>
INLINE auto pixel_labels(Labels labels) {
  const auto first = [=](uint32 pixel) {
    return labels.value(pixel / Labels::kWidth, pixel % Labels::kWidth);
  };
  return ComputedColumn<decltype(first)>{first};
}

// From a value for each image.
template <int kPixels, class Column>
INLINE auto for_all_pixels(Column column) {
  const auto first = [=](uint32 pixel) { return column.first(pixel / kPixels); };
  return ComputedColumn<decltype(first)>{first};
}

template <int kWidth, int kLanes, class Visit>
INLINE void for_own_columns(int /* row */, Visit visit) {
  for (int column = threadIdx.x % kLanes * 4; column < Rows<Real, kWidth>::kStride;
       column += kLanes * 4) {
    visit(column);
  }
}

// A row, as one of the `kLanes` neighbouring lanes that share it sees it.
template <int kWidth, int kLanes, class Index = int>
struct SharedRow {
  Index index;
  bool is_real;  // lanes past the batch work too, since shuffles need the whole warp

  INLINE bool is_leader() const { return is_real && threadIdx.x % kLanes == 0; }

  template <class Visit>
  INLINE void for_own_vec4s(Visit visit) const {
    for_own_columns<kWidth, kLanes>(index, visit);
  }

  // terms(column) gives a vec4. All the lanes get the result.
  template <class Total, class Terms, class Combine>
  INLINE Real fold(Total neutral, Terms terms, Combine combine) const {
    Total total = neutral;
    for_own_vec4s([&](auto column) {
      const Vec4<Real> vec4 = terms(column);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        total = column + i < kWidth ? combine(total, vec4[i]) : total;
      }
    });
    return combine_lanes<kLanes>(total, combine);
  }

  template <class Terms>
  INLINE Real sum(Terms terms) const {
    using Total = Accumulator<kWidth / kLanes>;
    return fold(Total{0}, terms, [](Total a, Total b) { return a + b; });
  }

  template <class Terms>
  INLINE Real largest(Terms terms) const {
    return fold(-infinity<Real>(), terms, [](Real a, Real b) { return fmax(a, b); });
  }

  // Unlike in `largest`, NaN wins a maximum.
  template <bool kIsMax, class Terms>
  INLINE Real reduce(Terms terms) const {
    if constexpr (kIsMax) {
      return fold(-infinity<Real>(), terms, [](Real a, Real b) { return larger(a, b); });
    } else {
      return sum(terms);
    }
  }

  template <class Output, class Terms>
  INLINE void store(Output& output, Terms terms) const {
    if (is_real) {
      for_own_vec4s([&](auto column) { output.store(index, column, terms(column)); });
    }
  }
};

template <int kWidth, int kLanes, class Visit>
INLINE void for_each_row(Block block, int rows, Visit visit) {
  constexpr int kBlockRows = kThreads / kLanes;
#pragma unroll 1
  for (int64 first = block.index * kBlockRows; first < rows; first += block.count * kBlockRows) {
    const int64 row = first + threadIdx.x / kLanes;
    visit(SharedRow<kWidth, kLanes>{row < rows ? static_cast<int>(row) : rows - 1, row < rows});
  }
}

// Returns a function from a column to exp(logit - largest) of its vec4.
template <class Logits>
INLINE auto shifted_powers(Logits logits, Real largest) {
  return [=](auto column) {
    const Vec4<Real> vec4 = logits(column);
    return make_vec4([&](int i) { return exp(vec4[i] - largest); });
  };
}

// The epilogue's output has width 1.
template <int kLanes, bool kIsMax, class Worker, class Input, class Epilogue>
INLINE void row_reduce(Worker worker, int rows, const Input& input, Epilogue epilogue) {
  for_each_row<Input::kWidth, kLanes>(worker, rows, [&](auto row) {
    const Real result =
        row.template reduce<kIsMax>([&](auto column) { return input.load(row.index, column); });
    if (row.is_real) {
      for_own_columns<1, kLanes>(
          row.index, [&](auto column) { epilogue(row.index, column)(repeated(result)); });
    }
  });
}

// A warp reduces each `kColumns` columns of a wide row, to one column of `parts`.
template <int kColumns, bool kIsMax, class Input, class Parts>
INLINE void reduce_row_parts(Block block, int rows, Input input, Parts parts) {
  const Real neutral = kIsMax ? -infinity<Real>() : 0;
#pragma unroll 1
  for (int64 task = block.thread() / kWarp; task < int64{rows} * Parts::kWidth;
       task += block.threads() / kWarp) {
    const int row = task / Parts::kWidth;
    const int part = task % Parts::kWidth;
    const Real result = SharedRow<kColumns, kWarp>{row, true}.template reduce<kIsMax>([&](int own) {
      const int column = part * kColumns + own;
      const Vec4<Real> vec4 = input.load(row, min(column, Input::kStride - 4));
      return make_vec4([&](int i) { return column + i < Input::kWidth ? vec4[i] : neutral; });
    });
    if (threadIdx.x % kWarp == 0) {
      *parts.at(row, part) = result;
    }
  }
}

template <class Order>
INLINE double partial_weight_sum(const RunState* run, Order order, int source, int64 first_row,
                                 int64 stride) {
  const Real* mean_weights = source_array<const Real>(run, source);
  double total = 0;
  for (int64 row = first_row; row < run->rows; row += stride) {
    total += mean_weights[order[row]];
  }
  return total;
}

// Runs on kWarp blocks, so that a warp can later add their sums in one step.
INLINE void sum_weights(Block block, const RunState* run, BatchOrder order, int source,
                        double* sums) {
  const double total =
      sum_block({partial_weight_sum(run, order, source, block.thread(), block.threads()), 0}).x;
  if (threadIdx.x == 0) {
    sums[block.index] = total;
  }
}

// `sums` is null when each row weighs 1. The whole warp must take part.
INLINE double batch_weight_sum(int rows, const double* sums) {
  return sums ? sum_lanes<kWarp>(sums[threadIdx.x % kWarp]) : rows;
}

// A batch without weight has no gradient.
INLINE Real inverse_weight_sum(double weight_sum) {
  return weight_sum > 0 ? 1 / static_cast<Real>(weight_sum) : 0;
}

// Returns the warp's loss.
INLINE double store_warp_loss(double2 loss_and_hits, double2* warps_own) {
  const double2 total{sum_lanes<kWarp>(loss_and_hits.x), sum_lanes<kWarp>(loss_and_hits.y)};
  if (threadIdx.x % kWarp == 0) {
    *warps_own = total;
  }
  return total.x;
}

template <bool kStopsUpdate>
INLINE void report_loss(Block block, RunState* run, double2 loss_and_hits, double2* by_warp) {
  const double loss = store_warp_loss(loss_and_hits, by_warp + block.thread() / kWarp);
  if (kTrains && kStopsUpdate && threadIdx.x % kWarp == 0 && !isfinite(loss)) {
    run->diverged = 1;
  }
}

// `scale` multiplies the gradient.
template <int kLanes, class Worker, class Logits, class Labels, class RowWeights,
          class ClassWeights, class Output>
INLINE double2 cross_entropy(Worker worker, int rows, Real scale, const Logits& prediction,
                             const Labels& labels, const RowWeights& row_weights,
                             ClassWeights class_weights, Output&& gradient, Real smoothing) {
  double2 loss_and_hits{};
  for_each_row<Logits::kWidth, kLanes>(worker, rows, [&](auto row) {
    const int label = labels.first(row.index);
    const Real row_weight = row_weights.first(row.index);
    const auto logits = [&](auto column) { return prediction.load(row.index, column); };
    const auto wanted = [&](auto column) {
      const Vec4<Real> weights = class_weights.load(0, column);
      return make_vec4([&](int i) {
        const Real fraction =
            smoothing / Logits::kWidth + (column + i == label ? 1 - smoothing : 0);
        return fraction * weights[i] * row_weight;
      });
    };
    const Real largest = row.largest(logits);
    const auto powers = shifted_powers(logits, largest);
    const Real total = row.sum(powers);
    const Real log_total = log(total);
    const Real loss = row.sum([&](auto column) {
      const Vec4<Real> z = logits(column);
      const Vec4<Real> t = wanted(column);
      // A class that is masked by a logit of minus infinity adds nothing.
      return make_vec4(
          [&](int i) { return t[i] == 0 ? 0 : t[i] * (log_total + (largest - z[i])); });
    });
    // Negated, so that the first of several equal logits wins.
    const Real choice = row.largest([&](auto column) {
      const Vec4<Real> z = logits(column);
      return make_vec4([&](int i) { return z[i] == largest ? -(column + i) : -infinity<Real>(); });
    });
    if (row.is_leader()) {
      loss_and_hits.x += loss;
      loss_and_hits.y += choice == -label;
    }
    const Real power_scale = row.sum(wanted) / total;
    row.store(gradient, [&](auto column) {
      const Vec4<Real> p = powers(column);
      const Vec4<Real> t = wanted(column);
      return make_vec4([&](int i) { return (p[i] * power_scale - t[i]) * scale; });
    });
  });
  return loss_and_hits;
}

// formula(row, column, weighted) stores weighted(derivatives), and returns the vec4 of losses.
template <int kWidth, class Worker, class RowWeights, class Formula>
INLINE double2 pointwise_loss(Worker worker, int rows, Real scale, const RowWeights& row_weights,
                              Formula formula) {
  double total = 0;
  for_each_vec4<kWidth>(worker, rows, [&](auto row, auto column) {
    const Real row_weight = row_weights.first(row);
    const auto times = [&](Real factor, const Vec4<Real>& vec4) {
      return make_vec4(
          [&](int i) { return row < rows && column + i < kWidth ? vec4[i] * factor : 0; });
    };
    const auto weighted = [&](const Vec4<Real>& vec4) { return times(row_weight * scale, vec4); };
    const Vec4<Real> losses = times(row_weight, formula(row, column, weighted));
    total += losses[0] + losses[1] + losses[2] + losses[3];
  });
  return {total, 0};
}
