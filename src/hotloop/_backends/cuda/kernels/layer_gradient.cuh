// Sums over a fused region's rows, from the stash, in the registers of its warps.
#pragma once

#include "fragment_matmul.cuh"

// A warp's part of the column sums of some tensors, such as a bias's gradient. From `kFirstWarp`
// on, a grid of warps takes part, of which the first column has the results.
template <int kOutputs_, int kWarpsDown, int kWarpsAcross, int kFirstWarp>
struct VectorGradient {
  static constexpr int kOutputs = kOutputs_;
  static constexpr int kDown = divide_up(fragments_for(kOutputs), kWarpsDown);

  Real column_sums[kDown][2] = {};

  // Over `kRowTiles` warps' rows.
  template <int kRowTiles, class Grad>
  INLINE void accumulate(Grad grad) {
    for_own_columns<kRowTiles, true>(grad, [](int, const auto&) {});
  }

  // visit(m, output), in the one lane that has that output.
  template <class Visit>
  static INLINE void for_own_outputs(Visit visit) {
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
      if (has_outputs(m) && place() < kWarpsDown && lane_column() < 2) {
        visit(m, kFragmentSize * fragment_down(m) + 2 * lane_row() + lane_column());
      }
    }
  }

  // visit(m, output, sum), likewise. The whole warp must take part.
  template <class Visit>
  INLINE void for_own_totals(Visit visit) const {
    Real totals[kDown];
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
      const Real even = sum_lanes<4>(column_sums[m][0]);
      const Real odd = sum_lanes<4>(column_sums[m][1]);
      totals[m] = lane_column() == 0 ? even : odd;
    }
    for_own_outputs([&](int m, int output) { visit(m, output, totals[m]); });
  }

  // Each block has a copy, which a later job sums.
  INLINE void write_vector(Block block, Real* copies) const {
    constexpr int kStride = Rows<Real, kOutputs>::kStride;
    for_own_totals([&](int, int output, Real total) {
      if (output < kStride) {
        copies[block.index * kStride + output] = total;
      }
    });
  }

  INLINE void store_vector(ChipVector chip) const {
    for_own_totals([&](int, int output, Real total) { chip.set(output, total); });
  }

 protected:
  // visit(m, fragments), with each row tile's fragment of `grad`, transposed.
  template <int kRowTiles, bool kSumsColumns, class Grad, class Visit>
  INLINE void for_own_columns(Grad grad, Visit visit) {
    if (!takes_part()) {
      return;
    }
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
      // A warp past the edge repeats the last fragment, since a warpgroup's matmul needs all four.
      const int down = min(fragment_down(m), fragments_for(kOutputs) - 1);
      Fragment<typename Grad::Element> grads[kRowTiles];
#pragma unroll
      for (int k = 0; k < kRowTiles; ++k) {
        grads[k] = grad.template load<true>(down, k);
        if constexpr (kSumsColumns) {
          add_rows(column_sums[m], grads[k]);
        }
      }
      visit(m, grads);
    }
  }

  static INLINE int place() { return (uint32(own_warp()) + kWarps - kFirstWarp) % kWarps; }

  static INLINE bool takes_part() {
    return kWarpsDown * kWarpsAcross == kWarps || place() < kWarpsDown * kWarpsAcross;
  }

  static INLINE int fragment_down(int m) { return m * kWarpsDown + place() % kWarpsDown; }

  static INLINE bool has_outputs(int m) {
    return takes_part() && ((m + 1) * kWarpsDown <= fragments_for(kOutputs) ||
                            fragment_down(m) < fragments_for(kOutputs));
  }
};

// A warp's part of a weight's gradient, and perhaps of its bias's.
template <class Unit, int kOutputs, int kInputs_, int kWarpsDown, int kWarpsAcross, int kFirstWarp>
struct LayerGradient : VectorGradient<kOutputs, kWarpsDown, kWarpsAcross, kFirstWarp> {
  using Base = VectorGradient<kOutputs, kWarpsDown, kWarpsAcross, kFirstWarp>;
  static constexpr int kInputs = kInputs_;
  static constexpr int kAcross = divide_up(fragments_for(kInputs), kWarpsAcross);

  Fragment<Real> sums[Base::kDown][kAcross] = {};

  using Base::accumulate;

  // grad^T * input, over `kRowTiles` warps' rows.
  template <int kRowTiles, bool kSumsColumns, class Grad, class Input>
  INLINE void accumulate(Grad grad, Input input) {
    add_products<kRowTiles, kSumsColumns>(Unit{}, grad, input);
  }

  // visit(m, n, down, across): sums[m][n] is that fragment of the weight.
  template <class Visit>
  static INLINE void for_own_fragments(Visit visit) {
#pragma unroll
    for (int index = 0; index < Base::kDown * kAcross; ++index) {
      const int m = index / kAcross;
      const int n = index % kAcross;
      const bool is_repeated = fragments_for(kInputs) % kAcross != 0 &&
                               first_across() + n < Base::place() / kWarpsDown * kAcross;
      if (Base::has_outputs(m) && !is_repeated) {
        visit(m, n, Base::fragment_down(m), first_across() + n);
      }
    }
  }

  INLINE void write_weight(Block block, Real* copies) const {
    using Copy = Rows<Real, kInputs>;
    const Copy copy{copies + int64{block.index} * kOutputs * Copy::kStride};
    for_own_fragments([&](int m, int n, int down, int across) {
      write_fragment(sums[m][n], copy, kOutputs, WarpRows{kFragmentSize * down}, across);
    });
  }

 private:
  template <int kRowTiles, bool kSumsColumns, class Other, class Grad, class Input>
  INLINE void add_products(Other, Grad grad, Input input) {
    this->template for_own_columns<kRowTiles, kSumsColumns>(grad, [&](int m, const auto& grads) {
      Unit::template multiply<kRowTiles, true>(
          sums[m], OldSums{}, [&](int k) { return grads[k]; }, input, first_across());
    });
  }

  // From the stash a lane can load any of the rows, so no shuffle is needed.
  template <int kRowTiles, bool kSumsColumns, class Grad, class Input>
  INLINE void add_products(PlainFragments, Grad grad, Input input) {
    constexpr int kFragments = Base::kDown * kAcross;
    if constexpr (kSumsColumns) {
      Base::template accumulate<kRowTiles>(grad);
    }
#pragma unroll 1
    for (int k = 0; k < kRowTiles && Base::takes_part(); ++k) {
#pragma unroll(kFragments > 4 ? 2 : 4)
      for (int pair = 0; pair < kFragmentSize / 2; ++pair) {
#pragma unroll
        for (int index = 0; index < kFragments; ++index) {
          const int m = index / kAcross;
          const int n = index % kAcross;
          const int down = min(Base::fragment_down(m), fragments_for(kOutputs) - 1);
          PlainFragments::add_squares<true, true>(
              sums[m][n], grad.template square<true>(down, k, lane_row(), pair),
              input.template right_squares<true>(first_across() + n, k, pair));
        }
      }
    }
  }

  // The last warps across move back inside the weight, and so repeat some fragments.
  static INLINE int first_across() {
    return kWarpsAcross == 1
               ? 0
               : min(Base::place() / kWarpsDown * kAcross, fragments_for(kInputs) - kAcross);
  }
};
