// A row group: maps and sums along a row, such as a LayerNorm's, with the row in registers.
//
// `kLanes` neighbouring threads share a row, and each has all of a tensor of width 1. Threads past
// the batch repeat its last row, since the reductions need them all.
#pragma once

#include "fragment.cuh"
#include "partial_sums.cuh"

// The `Worker` (see pointwise.cuh).
template <int kLanes>
struct RowLanes {
  int row;
  bool is_real;
};

template <int kWidth, int kLanes>
constexpr int kHeldVec4S = kWidth == 1 ? 1 : divide_up(Rows<Real, kWidth>::kVec4S, kLanes);

template <int kWidth, int kLanes, class Visit>
INLINE void for_each_vec4(RowLanes<kLanes> lanes, int /* rows */, Visit visit) {
#pragma unroll
  for (int slot = 0; slot < kHeldVec4S<kWidth, kLanes>; ++slot) {
    const int column = kWidth == 1 ? 0 : 4 * (slot * kLanes + threadIdx.x % kLanes);
    if (column < Rows<Real, kWidth>::kStride) {
      visit(lanes.row, Own{column, slot});
    }
  }
}

// A thread's part of a row, padded with zeros. It has the methods of `Rows`.
template <int kWidth, int kLanes>
struct HeldRow {
  Vec4<Real> vec4s[kHeldVec4S<kWidth, kLanes>]{};

  INLINE Vec4<Real> load(int, Own column) const { return vec4s[column.slot]; }
  INLINE Real first(int) const { return vec4s[0][0]; }
  INLINE void store(int, Own column, const Vec4<Real>& vec4) {
    vec4s[column.slot] = padded<kWidth>(column, vec4);
  }
};

template <int kLanes, class Visit>
INLINE void for_each_held_row(Block block, int rows, Visit visit) {
  constexpr int kBlockRows = kThreads / kLanes;
#pragma unroll 1
  for (int64 first = block.index * kBlockRows; first < rows; first += block.count * kBlockRows) {
    const int64 row = first + threadIdx.x / kLanes;
    visit(RowLanes<kLanes>{row < rows ? static_cast<int>(row) : rows - 1, row < rows});
  }
}

template <int kLanes, class Matrix>
INLINE HeldRow<Matrix::kWidth, kLanes> read_row(RowLanes<kLanes> lanes, Matrix matrix) {
  HeldRow<Matrix::kWidth, kLanes> held;
  for_each_vec4<Matrix::kWidth>(
      lanes, 0, [&](int row, Own column) { held.vec4s[column.slot] = matrix.load(row, column); });
  return held;
}

template <int kLanes, int kWidth, class Matrix>
INLINE void write_row(RowLanes<kLanes> lanes, Matrix matrix, const HeldRow<kWidth, kLanes>& held) {
  if (!lanes.is_real || (kWidth == 1 && threadIdx.x % kLanes)) {
    return;
  }
  for_each_vec4<kWidth>(
      lanes, 0, [&](int row, Own column) { matrix.store(row, column, held.load(row, column)); });
  if constexpr (kWidth == 1) {
    matrix.store(lanes.row, 4, {});
  }
}

// The whole block must take part. NaN wins a maximum.
template <bool kIsMax, int kLanes, int kWidth, class Epilogue>
INLINE void reduce_row(RowLanes<kLanes> lanes, const HeldRow<kWidth, kLanes>& held,
                       Epilogue epilogue) {
  const auto combine = [](Real a, Real b) { return kIsMax ? larger(a, b) : a + b; };
  Real total = kIsMax ? -infinity<Real>() : 0;
  for_each_vec4<kWidth>(lanes, 0, [&](int row, Own column) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      total = column + i < kWidth ? combine(total, held.load(row, column)[i]) : total;
    }
  });
  total = combine_lanes<(kLanes < kWarp ? kLanes : kWarp)>(total, combine);
  if constexpr (kLanes > kWarp) {
    constexpr int kRowWarps = kLanes / kWarp;
    Real* by_warp = on_chip<Real>(0);
    __syncthreads();
    if (threadIdx.x % kWarp == 0) {
      by_warp[own_warp()] = total;
    }
    __syncthreads();
    const Real* own = by_warp + own_warp() / kRowWarps * kRowWarps;
    total = own[0];
#pragma unroll
    for (int warp = 1; warp < kRowWarps; ++warp) {
      total = combine(total, own[warp]);
    }
  }
  epilogue(lanes.row, Own{0, 0})(repeated(total));
}

// Of each column, over a block's rows.
template <int kWidth, int kLanes>
struct ColumnSums {
  Sums sums[kHeldVec4S<kWidth, kLanes>];

  INLINE void add(RowLanes<kLanes> lanes, const HeldRow<kWidth, kLanes>& held) {
    if (lanes.is_real) {
      for_each_vec4<kWidth>(
          lanes, 0, [&](int row, Own column) { sums[column.slot].add(held.load(row, column)); });
    }
  }

  // To the block's row of `parts`.
  INLINE void write(Block block, Real* parts) {
    using Grid = ThreadGrid<kLanes>;
#pragma unroll
    for (Sums& each : sums) {
      each = merge_down<Grid>(each);
    }
    if (Grid::down() == 0) {
      for_each_vec4<kWidth>(RowLanes<kLanes>{block.index}, 0, [&](int row, Own column) {
        Rows<Real, kWidth>{parts}.store(row, column, sums[column.slot].sums);
      });
    }
  }
};
