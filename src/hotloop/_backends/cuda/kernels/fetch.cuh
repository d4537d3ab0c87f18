// A block loads a fused region's parameters in two steps, so that many loads are in flight
// together: into its registers, past the L1 cache, and then into shared memory.
#pragma once

#include "chip_matrix.cuh"

// Each warp's fragments from its `kFirst` on, `kCount` of them.
template <int kOutputs, int kInputs, int kFirst, int kCount>
class FetchedWeight {
 public:
  INLINE explicit FetchedWeight(Rows<Real, kInputs> weight) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const int row = WarpRows{kFragmentSize * down(i / 2)}.row(i % 2);
      const int column = own_column(across(i / 2));
      const bool is_inside = row < kOutputs && column < weight.kStride;
      fragments_[i / 2].store(i % 2,
                              is_inside ? load_fresh_vec4(weight.at(row, column)) : Vec4<Real>{});
    }
  }

  template <class T>
  INLINE void put(ChipMatrix<T, kInputs> chip) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (down(i) < fragments_for(kOutputs)) {
        chip.store(down(i), across(i), converted<T>(fragments_[i]));
      }
    }
  }

 private:
  static INLINE uint32 number(int i) { return (kFirst + i) * kWarps + own_warp(); }
  static INLINE int down(int i) { return number(i) / fragments_for(kInputs); }
  static INLINE int across(int i) { return number(i) % fragments_for(kInputs); }

  Fragment<Real> fragments_[kCount];
};

template <int kWidth>
class FetchedVector {
 public:
  INLINE explicit FetchedVector(Rows<Real, kWidth> vector) {
    for_own([&](int i, int column) {
      values_[i] = column < kWidth ? __ldcg(vector.at(0, column)) : 0;
    });
  }

  template <class Vector>
  INLINE void put(Vector chip) const {
    for_own([&](int i, int column) { chip.set(column, values_[i]); });
  }

 private:
  static constexpr int kPadded = kFragmentSize * fragments_for(kWidth);

  template <class Visit>
  static INLINE void for_own(Visit visit) {
#pragma unroll
    for (int i = 0; i < divide_up(kPadded, kThreads); ++i) {
      if (const int column = i * kThreads + threadIdx.x; column < kPadded) {
        visit(i, column);
      }
    }
  }

  Real values_[divide_up(kPadded, kThreads)] = {};
};
