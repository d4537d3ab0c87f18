// A dense layer's matmuls, and its bias gradient. A weight is [outputs][inputs].
//
// A sum over a long batch is cut into parts of `part_rows` rows, each with its own blocks and its
// own copy of the result. `sum_parts` then adds the copies in a fixed order, so no atomics are
// used.
#pragma once

#include "common.cuh"
#include "tile_matmul.cuh"
#include "update.cuh"

// Forward, epilogue(left * weight^T); or else the input gradient, epilogue(left * weight).
template <class T, bool kStartsEarly, bool kForward, int kOutputs, class Left, class Weight,
          class Epilogue>
INLINE void dense(Block block, int rows, Left left, Weight weight, Epilogue epilogue) {
  constexpr int kColumns = kForward ? Rows<Real, kOutputs>::kStride : Weight::kStride;
  constexpr int kTilesAcross = divide_up(kColumns, T::kColumns);
  const int tile = block.index / T::kCluster;
  const int row = tile / kTilesAcross * T::kRows;
  if (row < rows) {
    tile_matmul<T, kStartsEarly>(
        MatrixOperand<true, Left>{left, rows}, MatrixOperand<kForward, Weight>{weight, kOutputs},
        row, tile % kTilesAcross * T::kColumns, rows, kColumns, 0, Left::kWidth,
        [&](int row, int column) { return [=] { return epilogue(row, column); }; });
  }
}

// The same with an epilogue of row_loop.cuh. The result may be a flattened image of `kPixels`
// pixels.
template <class T, bool kForward, int kOutputs, int kPixels, class Place, class Left, class Weight,
          class Epilogue>
INLINE void dense_by_rows(Place place, int rows, Left left, Weight weight, Epilogue epilogue) {
  constexpr int kStride = kForward ? Rows<Real, kOutputs>::kStride : Weight::kStride / kPixels;
  matmul_by_rows<T>(
      place, place.part, rows, Left::kWidth, MatrixOperand<true, Left>{left, rows},
      MatrixOperand<kForward, Weight>{weight, kOutputs}, [](int row) { return row; },
      [&](uint32 column) {
        return [=, begin = epilogue(column % kStride)](int row) {
          return begin(row * kPixels + column / kStride);
        };
      });
}

// grad^T * input, for an operand of `kColumns` columns. Overwrites its part's copy, with zeros if
// the batch ends before the part.
template <class T, bool kStartsEarly, int kColumns, class Input, class Grad, class Sink>
INLINE void weight_gradient(Block block, int rows, int part_rows, Input input, Grad grad,
                            Sink sink) {
  constexpr int kTilesAcross = divide_up(kColumns, T::kColumns);
  constexpr int kTiles = divide_up(Grad::kWidth, T::kRows) * kTilesAcross;
  const int part = block.index / kTiles;
  const int tile = block.index % kTiles;
  const int first = min(part * part_rows, rows);
  const int64 first_output = int64{part} * Grad::kWidth;
  tile_matmul<T, kStartsEarly>(
      MatrixOperand<false, Grad>{grad, rows}, input, tile / kTilesAcross * T::kRows,
      tile % kTilesAcross * T::kColumns, Grad::kWidth, kColumns, first,
      first + min(part_rows, rows - first),
      [&](int row, int column) { return sink((first_output + row) * kColumns + column); });
}

template <class T, bool kStartsEarly, class Input, class Grad, class Sink>
INLINE void dense_weight_gradient(Block block, int rows, int part_rows, Input input, Grad grad,
                                  Sink sink) {
  weight_gradient<T, kStartsEarly, Input::kStride>(
      block, rows, part_rows, MatrixOperand<false, Input>{input, rows}, grad, sink);
}

// Adds terms(index, column) for index < count. A block takes `kVec4S` vec4s of the `columns`
// columns, and its threads share the indices.
template <int kVec4S, class Terms, class Sink>
INLINE void sum_down(int64 first_vec4, int64 columns, int count, Terms terms, Sink sink) {
  constexpr int kThreadsDown = kThreads / kVec4S;
  const int64 column = (first_vec4 + threadIdx.x % kVec4S) * 4;
  const auto finish = sink(min(column, columns - 4))();
  Vec4<Real> total{};
  // Whole runs, so that even a short sum has all its loads in flight together.
  constexpr int kRun = 8;
#pragma unroll 1
  for (int first = threadIdx.x / kVec4S; first < count && column < columns;
       first += kRun * kThreadsDown) {
    Vec4<Real> run[kRun];
#pragma unroll
    for (int n = 0; n < kRun; ++n) {
      const int index = first + n * kThreadsDown;
      run[n] = index < count ? terms(index, column) : Vec4<Real>{};
    }
#pragma unroll
    for (int n = 0; n < kRun; ++n) {
      total = make_vec4([&](int i) { return total[i] + run[n][i]; });
    }
  }
  // The lanes of a warp that share a vec4, and then the warps.
  constexpr int kApart = kVec4S < kWarp ? kWarp : kVec4S;
#pragma unroll
  for (int distance = kVec4S; distance < kWarp; distance *= 2) {
    total =
        make_vec4([&](int i) { return total[i] + __shfl_xor_sync(kAllLanes, total[i], distance); });
  }
  Vec4<Real>* totals = on_chip<Vec4<Real>>(0);
  totals[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x < kVec4S && column < columns) {
#pragma unroll
    for (int other = kApart; other < kThreads; other += kApart) {
      const Vec4<Real> term = totals[other + threadIdx.x];
      total = make_vec4([&](int i) { return total[i] + term[i]; });
    }
    finish(total);
  }
}

template <int kVec4S, class Grad, class Sink>
INLINE void bias_gradient(Block block, int rows, int part_rows, Grad grad, Sink sink) {
  constexpr int kBlocksAcross = divide_up(Grad::kVec4S, kVec4S);
  const int part = block.index / kBlocksAcross;
  const int first = min(part * part_rows, rows);
  sum_down<kVec4S>(
      block.index % kBlocksAcross * kVec4S, Grad::kStride, min(part_rows, rows - first),
      [&](int row, int column) { return grad.load(first + row, column); },
      [&](int64 column) { return sink(int64{part} * Grad::kStride + column); });
}

template <int kVec4S, class Sink>
INLINE void sum_parts(Block block, const Real* copies, int parts, int64 size, Sink sink) {
  sum_down<kVec4S>(
      int64{block.index} * kVec4S, size, parts,
      [&](int part, int64 column) { return load_vec4(copies + part * size + column); }, sink);
}
