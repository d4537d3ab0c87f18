// Jobs that look at whole rows: softmax and the losses.
//
// A loss returns its thread's (loss, hits). `report_loss` leaves one such pair for each warp, which
// `advance` sums. It sets run->diverged itself, so that the update need not wait for that sum.
#pragma once

#include "common.cuh"
#include "pointwise.cuh"
#include "random.cuh"

// Stands in for an operand that a job does not have.
struct Absent {
  INLINE Vec4<Real> load(int, int) const { return {{1, 1, 1, 1}}; }
  INLINE Real first(int) const { return 1; }
  INLINE void store(int, int, const Vec4<Real>&) const {}
};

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

template <int kLanes, class Worker, class Input, class Output>
INLINE void softmax(Worker worker, int rows, const Input& input, Output&& output) {
  for_each_row<Input::kWidth, kLanes>(worker, rows, [&](auto row) {
    const auto logits = [&](auto column) { return input.load(row.index, column); };
    const auto powers = shifted_powers(logits, row.largest(logits));
    const Real total = row.sum(powers);
    row.store(output, [&](auto column) {
      const Vec4<Real> vec4 = powers(column);
      return make_vec4([&](int i) { return vec4[i] / total; });
    });
  });
}

template <int kLanes, class Worker, class Probabilities, class Grad, class Output>
INLINE void softmax_gradient(Worker worker, int rows, const Probabilities& probabilities,
                             const Grad& grad, Output&& output) {
  for_each_row<Grad::kWidth, kLanes>(worker, rows, [&](auto row) {
    const auto weighted_grad = [&](auto column, Real offset) {
      const Vec4<Real> p = probabilities.load(row.index, column);
      const Vec4<Real> dy = grad.load(row.index, column);
      return make_vec4([&](int i) { return p[i] * (dy[i] - offset); });
    };
    const Real mean = row.sum([&](auto column) { return weighted_grad(column, 0); });
    row.store(output, [&](auto column) { return weighted_grad(column, mean); });
  });
}

template <class Order>
INLINE double partial_weight_sum(const Run* run, Order order, int source, int64 first_row,
                                 int64 stride) {
  const Real* mean_weights = source_array<const Real>(run, source);
  double total = 0;
  for (int64 row = first_row; row < run->rows; row += stride) {
    total += mean_weights[order[row]];
  }
  return total;
}

// Runs on kWarp blocks, so that a warp can later add their sums in one step.
INLINE void sum_weights(Block block, const Run* run, BatchOrder order, int source, double* sums) {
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

INLINE void report_loss(Block block, Run* run, double2 loss_and_hits, double2* by_warp) {
  const double loss = store_warp_loss(loss_and_hits, by_warp + block.thread() / kWarp);
  if (kTrains && threadIdx.x % kWarp == 0 && !isfinite(loss)) {
    run->diverged = 1;
  }
}

template <int kLanes, class Worker, class Logits, class Labels, class RowWeights,
          class ClassWeights, class Output>
INLINE double2 cross_entropy(Worker worker, int rows, double weight_sum, const Logits& prediction,
                             const Labels& labels, const RowWeights& row_weights,
                             ClassWeights class_weights, Output&& gradient, Real smoothing) {
  const Real scale = inverse_weight_sum(weight_sum);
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
      return make_vec4([&](int i) { return t[i] * (log_total + (largest - z[i])); });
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

// formula(prediction, target, loss&, gradient&, hit&)
template <bool kMean, class Worker, class Prediction, class Target, class RowWeights, class Output,
          class Formula>
INLINE double2 pointwise_loss(Worker worker, int rows, double weight_sum,
                              const Prediction& prediction, const Target& target,
                              const RowWeights& row_weights, Output&& gradient, Formula formula) {
  constexpr int kWidth = Prediction::kWidth;
  const Real scale = kMean ? inverse_weight_sum(weight_sum * kWidth) : 1;
  double2 loss_and_hits{};
  for_each_vec4<kWidth>(worker, rows, [&](auto row, auto column) {
    const Vec4<Real> y = prediction.load(row, column);
    const Vec4<Real> t = target.load(row, column);
    const Real row_weight = row_weights.first(row);
    Vec4<Real> slopes;
    Real losses = 0;
    Real hits = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Real loss;
      Real slope;
      Real hit;
      formula(y[i], t[i], loss, slope, hit);
      const bool is_real = row < rows && column + i < kWidth;
      slopes[i] = is_real ? slope * (row_weight * scale) : 0;
      losses += is_real ? loss * row_weight : 0;
      hits += is_real ? hit : 0;
    }
    loss_and_hits.x += losses;
    loss_and_hits.y += hits;
    gradient.store(row, column, slopes);
  });
  return loss_and_hits;
}
