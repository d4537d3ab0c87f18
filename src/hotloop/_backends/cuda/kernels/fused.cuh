// A fused region (a fused MLP): each warp takes 16 rows through many layers, forward and back, in
// its registers.
//
// The weights lie in shared memory, so the warps never wait for each other on the way. What is
// needed later is stashed in shared memory, or else goes to memory. A weight's gradient sums over
// the rows of all the warps: after a barrier, each computes its own part of it from the stash.
#pragma once

#include "fetch.cuh"
#include "fragment_matmul.cuh"
#include "layer_gradient.cuh"
#include "pointwise.cuh"
#include "random.cuh"

// Lane r gives the number in the data set of the warp's row r.
template <class Source>
INLINE RowTile<Real, Source::kWidth> gather_row_tile(Source source, uint32 index) {
  const uint32 indices[2] = {__shfl_sync(kAllLanes, index, 2 * lane_row()),
                             __shfl_sync(kAllLanes, index, 2 * lane_row() + 1)};
  RowTile<Real, Source::kWidth> row_tile;
  for_each_vec4<Source::kWidth>(WarpRows{}, 0, [&](Own row, Own column) {
    row_tile.fragments[column.slot].store(row.slot, source.load(indices[row.slot], column));
  });
  return row_tile;
}

// The row of the batch whose index this lane gives. Those past the batch repeat its last, so their
// values are as finite as its; the loss gives them no gradient.
INLINE int row_to_gather(WarpRows warp, int rows) {
  return min(warp.first + static_cast<int>(threadIdx.x % kFragmentSize), rows - 1);
}

// Forward, start + left * weight^T; or else the input gradient, left * weight.
template <class Unit, bool kForward, int kWidth, class Start, class Left, class Weight>
INLINE RowTile<Real, kWidth> fused_matmul(Start start, const Left& left, Weight weight) {
  RowTile<Real, kWidth> result;
  Unit::template multiply<Left::kFragments, !kForward>(
      result.fragments, start, [&](int k) { return left.fragments[k]; }, weight, 0);
  return result;
}

// Stands in for a row tile, and stores max(value, 0) in it.
template <class Held>
struct Rectifying {
  Held& row_tile;

  INLINE void store(Own row, Own column, const Vec4<Real>& vec4) const {
    row_tile.fragments[column.slot].store_rectified(row.slot, Held::padded_at(column, vec4));
  }
};

template <int kWidth, class Epilogue>
INLINE void finish(WarpRows warp, const RowTile<Real, kWidth>& produced, Epilogue epilogue) {
  for_each_vec4<kWidth>(
      warp, 0, [&](Own row, Own column) { epilogue(row, column)(produced.load(row, column)); });
}

template <class T, class Held, int kWidth>
INLINE void stash(ChipMatrix<T, kWidth> chip, const RowTile<Held, kWidth>& row_tile) {
#pragma unroll
  for (int across = 0; across < fragments_for(kWidth); ++across) {
    chip.store(own_warp(), across, converted<T>(row_tile.fragments[across]));
  }
}

template <class T, int kWidth>
INLINE RowTile<T, kWidth> unstash(ChipMatrix<T, kWidth> chip) {
  RowTile<T, kWidth> row_tile;
  __syncwarp();
#pragma unroll
  for (int across = 0; across < fragments_for(kWidth); ++across) {
    row_tile.fragments[across] = chip.template load<false>(own_warp(), across);
  }
  return row_tile;
}

template <class Matrix>
INLINE bool is_within_stride(Own column) {
  return column.slot < Matrix::kStride / kFragmentSize || column < Matrix::kStride;
}

template <class Matrix, class Held>
INLINE void write_row_tile(WarpRows warp, int rows, Matrix matrix, const Held& row_tile) {
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    if (const Own row = warp.row(slot); row < rows) {
      auto* first = matrix.at(row, own_column(0));
      for_own_columns<Held::kWidth, 4>(row, [&](Own column) {
        if (is_within_stride<Matrix>(column)) {
          write_vec4(row_tile.fragments[column.slot], slot, first + kFragmentSize * column.slot);
        }
      });
    }
  }
}

// Rows past the batch read as zeros.
template <class T, class Matrix>
INLINE RowTile<T, Matrix::kWidth> read_row_tile(WarpRows warp, int rows, Matrix matrix) {
  RowTile<T, Matrix::kWidth> row_tile;
  for_each_vec4<Matrix::kWidth>(warp, rows, [&](Own row, Own column) {
    read_vec4(row_tile.fragments[column.slot], row.slot,
              matrix.at(row, own_column(0)) + kFragmentSize * column.slot,
              row < rows && is_within_stride<Matrix>(column));
  });
  return row_tile;
}

INLINE void add_to(double2& total, double2 part) {
  total = {total.x + part.x, total.y + part.y};
}

// A barrier after stores to shared memory that other warps' matmuls read. Only warpgroups need the
// fence, which waits for all of a warp's accesses to memory.
template <bool kUsesWarpgroups>
INLINE void block_barrier() {
  if constexpr (kUsesWarpgroups) {
    publish_to_warpgroups();
  }
  __syncthreads();
}

// The fused plan's loop. Each iteration takes `kRowTiles` warps' rows. A block calls begin(index)
// once, and then body(warp, index, next_index), with the indices that `gather_row_tile` wants.
template <int kRowTiles, bool kUsesWarpgroups, class Begin, class Body>
INLINE void for_each_iteration(Block block, int rows, BatchOrder order, Begin begin, Body body) {
  constexpr int kRows = kRowTiles * kFragmentSize;
  const auto warp_at = [](int first) { return WarpRows{first + kFragmentSize * own_warp()}; };
  uint32 index = order[row_to_gather(warp_at(block.index * kRows), rows)];
  begin(index);
  block_barrier<kUsesWarpgroups>();
#pragma unroll 1
  for (int first = block.index * kRows; first < rows; first += block.count * kRows) {
    const uint32 next_index = order[row_to_gather(warp_at(first + block.count * kRows), rows)];
    body(warp_at(first), index, next_index);
    index = next_index;
  }
}
