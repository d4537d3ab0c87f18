// A warp's part of a product, from operands in shared memory, on each kind of arithmetic unit.
//
// All share the tensor cores' layout of the sums, in pieces of 16 by 8: element e of
// sums[i][j] is at row 16 * i + lane / 4 + 8 * (e / 2), column 8 * j + 2 * (lane % 4) + e % 2.
//
// Each has `accumulate(sums, a, b)`, which adds `kStep` of the depth, from the tiles' corners on.
#pragma once

#include "common.cuh"

// An operand in shared memory. `outer` is the result's row for a, and its column for b.
template <class T, int kStride, bool kDepthIsContiguous_>
struct StridedTile {
  static constexpr bool kDepthIsContiguous = kDepthIsContiguous_;

  T* data;

  // Moving by a lane's offset and then by a constant lets the constant become part of the load.
  INLINE StridedTile from(int outer, int depth) const {
    return {data + (kDepthIsContiguous ? outer * kStride + depth : depth * kStride + outer)};
  }

  INLINE T* at(int outer, int depth) const { return from(outer, depth).data; }
};

// Plain fused multiply-adds: true float32 and float64 on any GPU.
struct PlainUnit {
  using Element = Real;
  static constexpr int kStep = 4;

  template <class Tile>
  static INLINE Quad<Real> load_run(Tile tile, int outer) {
    if constexpr (Tile::kDepthIsContiguous) {
      return load_quad(tile.at(outer, 0));
    } else {
      return make_quad([&](int k) { return *tile.at(outer, k); });
    }
  }

  template <int kM, int kN, class A, class B>
  static INLINE void accumulate(Real (&sums)[kM][kN][4], A a, B b) {
    Quad<Real> right[kN][2];
#pragma unroll
    for (int n = 0; n < 2 * kN; ++n) {
      right[n / 2][n % 2] = load_run(b.from(2 * lane_column(), 0), n / 2 * 8 + n % 2);
    }
#pragma unroll
    for (int m = 0; m < 2 * kM; ++m) {
      const Quad<Real> left = load_run(a.from(lane_row(), 0), 8 * m);
#pragma unroll
      for (int k = 0; k < kStep; ++k) {
#pragma unroll
        for (int n = 0; n < 2 * kN; ++n) {
          Real& sum = sums[m / 2][n / 2][m % 2 * 2 + n % 2];
          sum = fma(left[k], right[n / 2][n % 2][k], sum);
        }
      }
    }
  }
};

#if __CUDA_ARCH__ >= 800

// Tensor cores on tf32 (T is float) or bfloat16. A fragment is 16 of the outer dimension by 32
// bytes of depth, in four quarters of a word each. The instruction wants a's quarters to go along
// the outer dimension first, and b's along the depth first.
template <class T>
struct TensorUnit {
  using Element = T;
  static constexpr int kStep = 32 / sizeof(T);
  static constexpr bool kIsTf32 = sizeof(T) == 4;

  template <bool kDepthFirst, class Tile>
  static INLINE Tile quarter(Tile tile, int index) {
    const int outer_half = kDepthFirst ? index / 2 : index % 2;
    const int depth_half = kDepthFirst ? index % 2 : index / 2;
    return tile.from(outer_half * 8, depth_half * (kStep / 2));
  }

  template <bool kDepthFirst, class Tile>
  static INLINE void load_fragment(uint32 (&words)[4], Tile tile, int outer) {
    const Tile lanes_quarter = quarter<kDepthFirst>(tile, threadIdx.x % kWarp / 8);
    if constexpr (Tile::kDepthIsContiguous) {
      load_matrices(words, lanes_quarter.from(threadIdx.x % 8, 0).at(outer, 0));
    } else if constexpr (!kIsTf32) {
      load_matrices_transposed(words, lanes_quarter.from(0, threadIdx.x % 8).at(outer, 0));
    } else {
      const Tile own = tile.from(lane_row(), lane_column());
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        words[w] = __float_as_uint(*quarter<kDepthFirst>(own, w).at(outer, 0));
      }
    }
    // The tensor cores would truncate, which biases every product towards zero.
    if constexpr (kIsTf32) {
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        words[w] = round_to_tf32(words[w]);
      }
    }
  }

  template <int kM, int kN, class A, class B>
  static INLINE void accumulate(float (&sums)[kM][kN][4], A a, B b) {
    uint32 right[kN / 2][4];
#pragma unroll
    for (int pair = 0; pair < kN / 2; ++pair) {
      load_fragment<true>(right[pair], b, 16 * pair);
    }
#pragma unroll
    for (int m = 0; m < kM; ++m) {
      uint32 left[4];
      load_fragment<false>(left, a, 16 * m);
#pragma unroll
      for (int n = 0; n < kN; ++n) {
        if constexpr (kIsTf32) {
          multiply_tf32(sums[m][n], left, right[n / 2][n % 2 * 2], right[n / 2][n % 2 * 2 + 1]);
        } else {
          multiply_bfloat16(sums[m][n], left, right[n / 2][n % 2 * 2], right[n / 2][n % 2 * 2 + 1]);
        }
      }
    }
  }
};

struct Float64TensorUnit {
  using Element = double;
  static constexpr int kStep = 4;

  template <int kM, int kN, class A, class B>
  static INLINE void accumulate(double (&sums)[kM][kN][4], A a, B b) {
    double right[kN];
#pragma unroll
    for (int n = 0; n < kN; ++n) {
      right[n] = *b.from(lane_row(), lane_column()).at(8 * n, 0);
    }
#pragma unroll
    for (int m = 0; m < 2 * kM; ++m) {
      const double left = *a.from(lane_row(), lane_column()).at(8 * m, 0);
#pragma unroll
      for (int n = 0; n < kN; ++n) {
        multiply_float64(sums[m / 2][n][m % 2 * 2], sums[m / 2][n][m % 2 * 2 + 1], left, right[n]);
      }
    }
  }
};

#endif
