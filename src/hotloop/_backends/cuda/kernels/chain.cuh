// A chain: each warp takes 16 rows through many layers, forward and back, in its registers.
//
// The weights lie in shared memory, so the warps never wait for each other on the way. What is
// needed later is stashed in shared memory, or else goes to memory. A weight's gradient sums over
// the rows of all the warps: after a barrier, each finds its own part of it from the stash.
#pragma once

#include "patch.cuh"
#include "patch_product.cuh"
#include "pointwise.cuh"
#include "random.cuh"

INLINE int own_warp() {
  return threadIdx.x / kWarp;
}

// A weight as the products read it. The tensor cores ignore a tf32's last 13 bits, so adding half
// a unit rounds it, and can be undone.
constexpr uint32 kHalfTf32Unit = 1 << 12;

INLINE Patch<Tf32> as_weight(Tf32, const Patch<Real>& exact) {
  Patch<Tf32> patch;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    patch.at(i / 4, i % 4) =
        __uint_as_float(__float_as_uint(exact.at(i / 4, i % 4)) + kHalfTf32Unit);
  }
  return patch;
}

template <class T>
INLINE Patch<T> as_weight(T, const Patch<Real>& exact) {
  return converted<T>(exact);
}

// A block loads its parameters in two steps, so that many loads are in flight together. This is
// each warp's patches from its `kFirst` on, `kCount` of them. They come past the L1 cache.
template <int kOutputs, int kInputs, int kFirst, int kCount>
class FetchedWeight {
 public:
  INLINE explicit FetchedWeight(Rows<Real, kInputs> weight) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const int row = WarpRows{kPatchSize * down(i / 2)}.row(i % 2);
      const int column = own_column(across(i / 2));
      const bool is_inside = row < kOutputs && column < weight.kStride;
      patches_[i / 2].store(i % 2,
                            is_inside ? load_fresh_quad(weight.at(row, column)) : Quad<Real>{});
    }
  }

  template <class T>
  INLINE void put(ChipMatrix<T, kInputs> chip) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (down(i) < patches_for(kOutputs)) {
        chip.store(down(i), across(i), as_weight(T{}, patches_[i]));
      }
    }
  }

 private:
  static INLINE uint32 number(int i) { return (kFirst + i) * kWarps + own_warp(); }
  static INLINE int down(int i) { return number(i) / patches_for(kInputs); }
  static INLINE int across(int i) { return number(i) % patches_for(kInputs); }

  Patch<Real> patches_[kCount];
};

// As `FetchedWeight`. The model's storage pads a bias with zeros to more than a whole patch.
template <int kWidth>
class FetchedBias {
 public:
  INLINE explicit FetchedBias(Rows<Real, kWidth> bias) {
    for_own([&](int i, int output) { values_[i] = __ldcg(bias.at(0, output)); });
  }

  template <class Bias>
  INLINE void put(Bias chip) const {
    for_own([&](int i, int output) { chip.set(output, values_[i]); });
  }

 private:
  static constexpr int kPadded = kPatchSize * patches_for(kWidth);

  template <class Visit>
  static INLINE void for_own(Visit visit) {
#pragma unroll
    for (int i = 0; i < divide_up(kPadded, kThreads); ++i) {
      if (const int output = i * kThreads + threadIdx.x; output < kPadded) {
        visit(i, output);
      }
    }
  }

  Real values_[divide_up(kPadded, kThreads)] = {};
};

// Lane r gives the number in the data set of the warp's row r.
template <class Source>
INLINE Strip<Real, Source::kWidth> gather_strip(Source source, uint32 index) {
  const uint32 indices[2] = {__shfl_sync(kAllLanes, index, 2 * lane_row()),
                             __shfl_sync(kAllLanes, index, 2 * lane_row() + 1)};
  Strip<Real, Source::kWidth> strip;
  for_each_quad<Source::kWidth>(WarpRows{}, 0, [&](Own row, Own column) {
    strip.patches[column.slot].store(row.slot, source.load(indices[row.slot], column));
  });
  return strip;
}

// The row of the batch whose index this lane gives. Those past the batch repeat its last, so their
// values are as finite as its; the loss gives them no gradient.
INLINE int row_to_gather(WarpRows warp, int rows) {
  return min(warp.first + static_cast<int>(threadIdx.x % kPatchSize), rows - 1);
}

// Forward, start + left * weight^T; or else the input gradient, left * weight.
template <class Unit, bool kForward, int kWidth, class Start, class Left, class Weight>
INLINE Strip<Real, kWidth> chain_product(Start start, const Left& left, Weight weight) {
  Strip<Real, kWidth> result;
  Unit::template multiply<Left::kPatches, !kForward>(
      result.patches, start, [&](int k) { return left.patches[k]; }, weight, 0);
  return result;
}

// Stands in for a strip, and stores max(value, 0) in it.
template <class Held>
struct Rectifying {
  Held& strip;

  INLINE void store(Own row, Own column, const Quad<Real>& quad) const {
    strip.patches[column.slot].store_rectified(row.slot, Held::padded_at(column, quad));
  }
};

template <int kWidth, class Epilogue>
INLINE void finish(WarpRows warp, const Strip<Real, kWidth>& produced, Epilogue epilogue) {
  for_each_quad<kWidth>(
      warp, 0, [&](Own row, Own column) { epilogue(row, column)(produced.load(row, column)); });
}

template <class T, class Held, int kWidth>
INLINE void stash(ChipMatrix<T, kWidth> chip, const Strip<Held, kWidth>& strip) {
#pragma unroll
  for (int across = 0; across < patches_for(kWidth); ++across) {
    chip.store(own_warp(), across, converted<T>(strip.patches[across]));
  }
}

template <class T, int kWidth>
INLINE Strip<T, kWidth> unstash(ChipMatrix<T, kWidth> chip) {
  Strip<T, kWidth> strip;
  __syncwarp();
#pragma unroll
  for (int across = 0; across < patches_for(kWidth); ++across) {
    strip.patches[across] = chip.template load<false>(own_warp(), across);
  }
  return strip;
}

template <class Matrix, class Held>
INLINE void write_strip(WarpRows warp, int rows, Matrix matrix, const Held& strip) {
#pragma unroll
  for (int across = 0; across < Held::kPatches; ++across) {
    write_patch(strip.patches[across], matrix, rows, warp, across);
  }
}

template <class T, class Matrix>
INLINE Strip<T, Matrix::kWidth> read_strip(WarpRows warp, int rows, Matrix matrix) {
  Strip<T, Matrix::kWidth> strip;
#pragma unroll
  for (int across = 0; across < patches_for(Matrix::kWidth); ++across) {
    strip.patches[across] = read_patch<T>(matrix, rows, warp, across);
  }
  return strip;
}

INLINE void add_to(double2& total, double2 part) {
  total = {total.x + part.x, total.y + part.y};
}

// After stores to shared memory that other warps' products read.
INLINE void meet_warps() {
  publish_to_warpgroups();
  __syncthreads();
}

// A warp's part of a layer's gradients. From `kFirstWarp` on, a grid of warps divides the weight.
template <class Unit, int kOutputs_, int kInputs_, int kWarpsDown, int kWarpsAcross, int kFirstWarp>
struct LayerGradient {
  static constexpr int kOutputs = kOutputs_;
  static constexpr int kInputs = kInputs_;
  static constexpr int kDown = divide_up(patches_for(kOutputs), kWarpsDown);
  static constexpr int kAcross = divide_up(patches_for(kInputs), kWarpsAcross);

  Patch<Real> sums[kDown][kAcross] = {};
  Real bias_sums[kDown][2] = {};  // unused without a bias, and then never computed

  // error^T * input, over `kStrips` warps' rows.
  template <int kStrips, class Error, class Input>
  INLINE void accumulate(Error error, Input input) {
    if (!takes_part()) {
      return;
    }
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
      // A warp past the edge repeats the last patch, since a warpgroup's product needs all four.
      const int down = min(patch_down(m), patches_for(kOutputs) - 1);
      Patch<typename Error::Element> errors[kStrips];
#pragma unroll
      for (int k = 0; k < kStrips; ++k) {
        errors[k] = error.template load<true>(down, k);
        add_rows(bias_sums[m], errors[k]);
      }
      Unit::template multiply<kStrips, true>(
          sums[m], OldSums{}, [&](int k) { return errors[k]; }, input, first_across());
    }
  }

  // visit(m, n, down, across): sums[m][n] is that patch of the weight.
  template <class Visit>
  static INLINE void for_own_patches(Visit visit) {
#pragma unroll
    for (int index = 0; index < kDown * kAcross; ++index) {
      const int m = index / kAcross;
      const int n = index % kAcross;
      const bool is_repeated = patches_for(kInputs) % kAcross != 0 &&
                               first_across() + n < place() / kWarpsDown * kAcross;
      if (has_outputs(m) && !is_repeated) {
        visit(m, n, patch_down(m), first_across() + n);
      }
    }
  }

  // visit(m, output), in the one lane that has that bias.
  template <class Visit>
  static INLINE void for_own_biases(Visit visit) {
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
      if (has_outputs(m) && place() < kWarpsDown && lane_column() < 2) {
        visit(m, kPatchSize * patch_down(m) + 2 * lane_row() + lane_column());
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
    for_own_patches([&](int m, int n, int down, int across) {
      write_patch(sums[m][n], copy, kOutputs, WarpRows{kPatchSize * down}, across);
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
  static INLINE int place() { return (threadIdx.x / kWarp + kWarps - kFirstWarp) % kWarps; }

  static INLINE bool takes_part() {
    return kWarpsDown * kWarpsAcross == kWarps || place() < kWarpsDown * kWarpsAcross;
  }

  static INLINE int patch_down(int m) { return m * kWarpsDown + place() % kWarpsDown; }

  static INLINE bool has_outputs(int m) {
    return takes_part() &&
           ((m + 1) * kWarpsDown <= patches_for(kOutputs) || patch_down(m) < patches_for(kOutputs));
  }

  // The last warps across move back inside the weight, and so repeat some patches.
  static INLINE int first_across() {
    return kWarpsAcross == 1 ? 0
                             : min(place() / kWarpsDown * kAcross, patches_for(kInputs) - kAcross);
  }
};

// The fused plan's loop. A block takes turns of `kStrips` warps' rows. It calls begin(index) once,
// and then turn(warp, index, next_index), with the indices that `gather_strip` wants.
template <int kStrips, class Begin, class Turn>
INLINE void for_each_turn(Block block, int rows, BatchOrder order, Begin begin, Turn turn) {
  constexpr int kRows = kStrips * kPatchSize;
  const auto warp_at = [](int first) { return WarpRows{first + kPatchSize * own_warp()}; };
  uint32 index = order[row_to_gather(warp_at(block.index * kRows), rows)];
  begin(index);
  meet_warps();
#pragma unroll 1
  for (int first = block.index * kRows; first < rows; first += block.count * kRows) {
    const uint32 next_index = order[row_to_gather(warp_at(first + block.count * kRows), rows)];
    turn(warp_at(first), index, next_index);
    index = next_index;
  }
}
