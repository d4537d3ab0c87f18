// A layer's gradients in the registers of a fused region's warps, summed from the stash.
#pragma once

#include "fragment_matmul.cuh"

// A warp's part of a layer's gradients. From `kFirstWarp` on, a grid of warps divides the weight.
template <class Unit, int kOutputs_, int kInputs_, int kWarpsDown, int kWarpsAcross, int kFirstWarp>
struct LayerGradient {
  static constexpr int kOutputs = kOutputs_;
  static constexpr int kInputs = kInputs_;
  static constexpr int kDown = divide_up(fragments_for(kOutputs), kWarpsDown);
  static constexpr int kAcross = divide_up(fragments_for(kInputs), kWarpsAcross);

  Fragment<Real> sums[kDown][kAcross] = {};
  Real bias_sums[kDown][2] = {};  // unused without a bias, and then never computed

  // grad^T * input, over `kRowTiles` warps' rows.
  template <int kRowTiles, class Grad, class Input>
  INLINE void accumulate(Grad grad, Input input) {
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
        add_rows(bias_sums[m], grads[k]);
      }
      Unit::template multiply<kRowTiles, true>(
          sums[m], OldSums{}, [&](int k) { return grads[k]; }, input, first_across());
    }
  }

  // visit(m, n, down, across): sums[m][n] is that fragment of the weight.
  template <class Visit>
  static INLINE void for_own_fragments(Visit visit) {
#pragma unroll
    for (int index = 0; index < kDown * kAcross; ++index) {
      const int m = index / kAcross;
      const int n = index % kAcross;
      const bool is_repeated = fragments_for(kInputs) % kAcross != 0 &&
                               first_across() + n < place() / kWarpsDown * kAcross;
      if (has_outputs(m) && !is_repeated) {
        visit(m, n, fragment_down(m), first_across() + n);
      }
    }
  }

  // visit(m, output), in the one lane that has that bias.
  template <class Visit>
  static INLINE void for_own_biases(Visit visit) {
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
      if (has_outputs(m) && place() < kWarpsDown && lane_column() < 2) {
        visit(m, kFragmentSize * fragment_down(m) + 2 * lane_row() + lane_column());
      }
    }
  }

  // The whole warp must take part.
  INLINE void total_biases(Real (&totals)[kDown]) const {
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
      const Real even = sum_lanes<4>(bias_sums[m][0]);
      const Real odd = sum_lanes<4>(bias_sums[m][1]);
      totals[m] = lane_column() == 0 ? even : odd;
    }
  }

  // Each block has a copy of the gradient, for `sum_parts`.
  INLINE void write_weights(Block block, Real* copies) const {
    using Copy = Rows<Real, kInputs>;
    const Copy copy{copies + int64{block.index} * kOutputs * Copy::kStride};
    for_own_fragments([&](int m, int n, int down, int across) {
      write_fragment(sums[m][n], copy, kOutputs, WarpRows{kFragmentSize * down}, across);
    });
  }

  INLINE void write_biases(Block block, Real* copies) const {
    constexpr int kStride = Rows<Real, kOutputs>::kStride;
    Real totals[kDown];
    total_biases(totals);
    for_own_biases([&](int m, int output) {
      if (output < kStride) {
        copies[block.index * kStride + output] = totals[m];
      }
    });
  }

 private:
  static INLINE int place() { return (uint32(own_warp()) + kWarps - kFirstWarp) % kWarps; }

  static INLINE bool takes_part() {
    return kWarpsDown * kWarpsAcross == kWarps || place() < kWarpsDown * kWarpsAcross;
  }

  static INLINE int fragment_down(int m) { return m * kWarpsDown + place() % kWarpsDown; }

  static INLINE bool has_outputs(int m) {
    return takes_part() && ((m + 1) * kWarpsDown <= fragments_for(kOutputs) ||
                            fragment_down(m) < fragments_for(kOutputs));
  }

  // The last warps across move back inside the weight, and so repeat some fragments.
  static INLINE int first_across() {
    return kWarpsAcross == 1
               ? 0
               : min(place() / kWarpsDown * kAcross, fragments_for(kInputs) - kAcross);
  }
};
