// The tile primitive on plain matrices, whose sizes are known only at run time.
#pragma once

#include "tile_matmul.cuh"

// Rows without padding. If they are not aligned, they are copied element by element.
template <bool kAreAligned>
struct PlainRows {
  using Element = Real;
  static constexpr int kPieceBytes = kAreAligned ? 16 : sizeof(Real);

  const Real* data;
  int width;

  INLINE int stride() const { return width; }
  INLINE const Real* at(int row, int column) const { return data + int64{row} * width + column; }
};

template <bool kDepthIsContiguous, bool kAreAligned>
INLINE auto plain_operand(const Real* data, int outer, int depth) {
  return MatrixOperand<kDepthIsContiguous, PlainRows<kAreAligned>>{
      {data, kDepthIsContiguous ? depth : outer}, kDepthIsContiguous ? outer : depth};
}

// out[part] = a * b over `part_depth` of the depth. The first part adds `bias`, unless that is
// null.
//
// Blocks go down bands of tiles, so that those which run together share more of both operands in
// the L2 cache.
template <class T, bool kAIsTransposed, bool kBIsTransposed, bool kAreAligned>
INLINE void matmul(const Real* a, const Real* b, const Real* bias, Real* out, int rows, int columns,
                   int depth, int part_depth) {
  constexpr uint32 kBand = 8;
  const uint32 tiles_down = divide_up(rows, T::kRows);
  const uint32 tiles_across = divide_up(columns, T::kColumns);
  const uint32 part = blockIdx.x / (tiles_down * tiles_across);
  const uint32 tile = blockIdx.x % (tiles_down * tiles_across);
  const uint32 top = tile / (kBand * tiles_across) * kBand;
  const uint32 height = min(kBand, tiles_down - top);
  const uint32 within = tile - top * tiles_across;
  const int first = part * part_depth;
  const bool holds_vec4s = columns % 4 == 0 && reinterpret_cast<uint64>(out) % 16 == 0;
  const auto epilogue = [=](int row, int column) {
    return [=] {
      const Vec4<Real> start = make_vec4([&](int i) {
        return bias && part == 0 && column + i < columns ? bias[column + i] : Real{0};
      });
      return [=](const Vec4<Real>& sums) {
        const Vec4<Real> vec4 = make_vec4([&](int i) { return sums[i] + start[i]; });
        store_plain_vec4(out + (int64{part} * rows + row) * columns + column, vec4,
                         columns - column, holds_vec4s);
      };
    };
  };
  tile_matmul<T, false>(plain_operand<!kAIsTransposed, kAreAligned>(a, rows, depth),
                        plain_operand<kBIsTransposed, kAreAligned>(b, columns, depth),
                        (top + within % height) * T::kRows, within / height * T::kColumns, rows,
                        divide_up(columns, 4) * 4, first, first + min(part_depth, depth - first),
                        epilogue);
}

// `steps` of 16 independent instructions on each warp, for the unit's peak.
template <bool kOnTensorUnit>
INLINE void multiply_in_registers(Real* out, int steps) {
  Real sums[16][kOnTensorUnit ? 4 : 1] = {};
  const Real factor = Real{1} / (threadIdx.x + 2);
#pragma unroll 8
  for (int step = 0; step < steps; ++step) {
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      if constexpr (kOnTensorUnit) {
        multiply_float64(sums[n], factor, factor + n, factor);
      } else {
        sums[n][0] = fma(sums[n][0], factor, Real(n + 1));
      }
    }
  }
  Real total = 0;
  for (const auto& some : sums) {
    for (const Real sum : some) {
      total += sum;
    }
  }
  out[threadIdx.x] = total;
}
