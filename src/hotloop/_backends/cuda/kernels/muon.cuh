// An update whose direction is orthogonalized by Newton-Schulz steps, as Muon's is.
//
// `sum_direction_squares` and `store_direction` leave the direction X over its norm, in the type
// that matmuls read. Each step is three `multiply_add`s. Only `update_matrix` changes the model: it
// computes the momentum again, so a step that is stopped or skipped leaves no trace.
//
// Sizes are run-time values, so that layers share their code.
#pragma once

#include "common.cuh"
#include "tile_matmul.cuh"
#include "update.cuh"

INLINE int padded_width(int width) {
  return divide_up(width, 8) * 8;
}

// A weight's place in the model's storage. An `index` is one into X, whose rows are padded as those
// of `Rows`. So are the weight's, unless it `kIsFlat`.
template <int kStateSize_, bool kIsFlat>
struct StoredMatrix {
  static constexpr int kStateSize = kStateSize_;

  Real* weights;
  Real* gradients;
  Real* optimizer_state;
  int64 state_stride;
  int rows;
  int columns;
  Real unscale;  // of the gradients

  // `state` has one more slot, for the direction.
  struct Values {
    Vec4<Real> weight;
    Vec4<Real> gradient;
    Vec4<Real> state[kStateSize + 1];
  };

  template <class Visit>
  INLINE void for_own_vec4s(Block block, Visit visit) const {
    const int64 size = int64{rows} * padded_width(columns);
#pragma unroll 2
    for (int64 index = 4 * block.thread(); index < size; index += 4 * block.threads()) {
      visit(index);
    }
  }

  INLINE Values values(int64 index) const {
    Values own{load(weights, index)};
    const Vec4<Real> scaled = load(gradients, index);
    own.gradient = make_vec4([&](int i) { return scaled[i] * unscale; });
#pragma unroll
    for (int slot = 0; slot < kStateSize; ++slot) {
      own.state[slot] = load(optimizer_state + slot * state_stride, index);
    }
    return own;
  }

  INLINE Vec4<Real> load(const Real* data, int64 index) const {
    if constexpr (kIsFlat) {
      const int column = index % padded_width(columns);
      const Real* first = data + index / padded_width(columns) * columns + column;
      return make_vec4([&](int i) { return column + i < columns ? first[i] : Real{0}; });
    } else {
      return load_vec4(data + index);
    }
  }

  INLINE void store(Real* data, int64 index, const Vec4<Real>& vec4) const {
    if constexpr (kIsFlat) {
      const int column = index % padded_width(columns);
      Real* first = data + index / padded_width(columns) * columns + column;
      store_plain_vec4(first, vec4, columns - column, false);
    } else {
      store_vec4(data + index, vec4);
    }
  }
};

// Applies a rule to copies in registers. Returns whether a weight overflowed.
template <int kStateSize, class Values, class Rule>
INLINE bool apply_to_vec4(Values& own, const Coefficients& coefficients, Rule rule) {
  bool overflowed = false;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    overflowed |= apply_rule<kStateSize + 1>(rule, coefficients, own.weight[i], own.gradient[i],
                                             [&](int slot) -> Real& { return own.state[slot][i]; });
  }
  return overflowed;
}

template <class Matrix, class Rule>
INLINE Vec4<Real> direction_at(const Matrix& matrix, int64 index, const Coefficients& coefficients,
                               Rule rule) {
  auto own = matrix.values(index);
  apply_to_vec4<Matrix::kStateSize>(own, coefficients, rule);
  return own.state[Matrix::kStateSize];
}

// Leaves each block's part of the direction's squared norm, and after all those, of the weight's.
// In float64, so that no finite value's square overflows or vanishes.
template <bool kSumsWeights, class Matrix, class Rule>
INLINE void sum_direction_squares(Block block, Matrix matrix, const Coefficients* prepared,
                                  Rule rule, double* parts) {
  const Coefficients coefficients = *prepared;
  double2 own{};
  matrix.for_own_vec4s(block, [&](int64 index) {
    const Vec4<Real> direction = direction_at(matrix, index, coefficients, rule);
    const Vec4<Real> weight = kSumsWeights ? matrix.load(matrix.weights, index) : Vec4<Real>{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      own.x += double{direction[i]} * direction[i];
      own.y += kSumsWeights ? double{weight[i]} * weight[i] : 0;
    }
  });
  const double2 total = sum_block(own);
  if (threadIdx.x == 0) {
    parts[block.index] = total.x;
    parts[block.count + block.index] = total.y;
  }
}

template <class Matrix, class Rule, class Element>
INLINE void store_direction(Block block, Matrix matrix, const Coefficients* prepared, Rule rule,
                            const double* parts, int count, double eps, Element* x) {
  const Coefficients coefficients = *prepared;
  const double factor = 1 / fmax(sqrt(total_of_parts(parts, count)), eps);
  matrix.for_own_vec4s(block, [&](int64 index) {
    const Vec4<Real> direction = direction_at(matrix, index, coefficients, rule);
    store_vec4(x + index, make_vec4([&](int i) { return Real(direction[i] * factor); }));
  });
}

// What gives a weight the norm of the root of its rows. The whole warp must take part.
INLINE Real rescaling_factor(const double* parts, int count, int rows) {
  const double squares = total_of_parts(parts + count, count);
  return squares > 0 ? sqrt(rows / squares) : 1;
}

template <class T>
struct PaddedRows {
  using Element = T;
  static constexpr int kPieceBytes = 16;

  const T* data;
  int width;  // with the padding

  INLINE int stride() const { return width; }
  INLINE const T* at(int row, int column) const { return data + int64{row} * width + column; }
};

template <bool kDepthIsContiguous, class T>
INLINE auto padded_operand(const T* data, int outer, int depth) {
  return MatrixOperand<kDepthIsContiguous, PaddedRows<T>>{
      {data, padded_width(kDepthIsContiguous ? depth : outer)}, kDepthIsContiguous ? outer : depth};
}

// out = alpha * a * b + beta * addend, where `addend` may be null. The padding gets zeros.
template <class T, bool kAIsContiguous, bool kBIsContiguous, class Element>
INLINE void multiply_add(Block block, Element* a, Element* b, Element* addend, Element* out,
                         int rows, int columns, int depth, Real alpha, Real beta) {
  const int stride = padded_width(columns);
  const int tiles_across = divide_up(stride, T::kColumns);
  const int tile = block.index / T::kCluster;
  const auto epilogue = [=](int row, int column) {
    const int64 offset = int64{row} * stride + column;
    return [=] {
      const Element* source = addend;
      const Vec4<Real> term = source ? load_vec4(source + offset) : Vec4<Real>{};
      return [=](const Vec4<Real>& sums) {
        store_vec4(out + offset,
                   make_vec4([&](int i) { return alpha * sums[i] + beta * term[i]; }));
      };
    };
  };
  tile_matmul<T, false>(padded_operand<kAIsContiguous, Element>(a, rows, depth),
                        padded_operand<kBIsContiguous, Element>(b, columns, depth),
                        tile / tiles_across * T::kRows, tile % tiles_across * T::kColumns, rows,
                        stride, 0, depth, epilogue);
}

// `x` is orthogonal now. `rounded` is as in `updating_sink`.
template <bool kStoresGradients, class Matrix, class Rule, class Element, class Rounded>
INLINE void update_matrix(Block block, Matrix matrix, const Coefficients* prepared, Rule rule,
                          Run* run, const Element* x, Real gain, Rounded rounded) {
  constexpr int kStateSize = Matrix::kStateSize;
  const Coefficients coefficients = *prepared;
  if (run->diverged) {
    return;
  }
  matrix.for_own_vec4s(block, [&](int64 index) {
    auto own = matrix.values(index);
    const Vec4<Real> orthogonal = load_vec4(x + index);
    own.state[kStateSize] = make_vec4([&](int i) { return gain * orthogonal[i]; });
    if (apply_to_vec4<kStateSize>(own, coefficients, rule)) {
      run->overflowed = 1;
    }
    matrix.store(matrix.weights, index, own.weight);
    store_rounded(rounded, index, own.weight);
#pragma unroll
    for (int slot = 0; slot < kStateSize; ++slot) {
      matrix.store(matrix.optimizer_state + slot * matrix.state_stride, index, own.state[slot]);
    }
    if constexpr (kStoresGradients) {
      matrix.store(matrix.gradients, index, own.gradient);
    }
  });
}
