// A convolution whose groups have multiples of 8 channels: implicit GEMMs, all in one job.
//
// A narrow tile would spend its time on copies. So a GEMM takes a bundle of neighbouring groups, by
// a block-diagonal weight whose zeros are never stored. An infinity or a NaN reaches all its
// bundle.
#pragma once

#include "convolution.cuh"

// As `PartialSumsPlace`, where no block's columns leave their bundle. `first_column` counts within
// the bundle, as the matmul does, and `column` within the whole result, as the epilogue does.
template <int kAcross, int kVec4S, int kBundles>
struct BundlePlace {
  using Grid = ThreadGrid<kAcross>;
  static constexpr int kBundleColumns = 4 * kVec4S / kBundles;
  static constexpr int kBlocksABundle = divide_up(kBundleColumns, 4 * kAcross);

  int part;
  int bundle;
  int first_column;

  INLINE explicit BundlePlace(Block block)
      : part(block.index / (kBundles * kBlocksABundle)),
        bundle(block.index / kBlocksABundle % kBundles),
        first_column(block.index % kBlocksABundle * kAcross * 4) {}

  INLINE int column() const { return bundle * kBundleColumns + first_column + Grid::across() * 4; }
  INLINE bool has_column() const { return column() < (bundle + 1) * kBundleColumns; }

  template <class PartialSums, class Part>
  INLINE void publish(const PartialSums& sums, Part* parts) const {
    const Part total = merge_down<Grid>(sums.closed());
    if (Grid::down() == 0 && has_column()) {
      parts[int64{part} * kVec4S + column() / 4] = total;
    }
  }
};

// Of `kGroups` groups, which each have so many outputs and channels.
template <int kGroups, int kGroupOutputs_, int kGroupChannels_>
struct Bundle {
  static constexpr int kGroupOutputs = kGroupOutputs_;
  static constexpr int kGroupChannels = kGroupChannels_;
  static constexpr int kOutputs = kGroups * kGroupOutputs;
  static constexpr int kChannels = kGroups * kGroupChannels;
};

// One bundle's `kWidth` channels of an image, for `Windows` to gather.
template <int kWidth, class Image>
struct BundleChannels {
  using Element = typename Image::Element;

  Image image;
  int bundle;

  INLINE Element* at(int row, int column) const { return image.at(row, bundle * kWidth + column); }
};

// What a bundle's block-diagonal weights share. Outside the matrix, no two groups are equal.
template <class B, class Weight>
struct BlockDiagonal {
  using Element = typename Weight::Element;
  static constexpr int kRun = B::kGroupChannels;

  struct Row {
    const Element* data;
    int group;
  };

  struct Column {
    int offset;
    int group;
  };

  INLINE bool has(Row row, Column column) const { return row.group == column.group; }
  INLINE const Element* at(Row row, Column column) const { return row.data + column.offset; }
};

// Forward: a row for each output, and the bundle's channels for each tap.
template <class W, class B, class Weight>
struct BundleWeight : BlockDiagonal<B, Weight> {
  using Base = BlockDiagonal<B, Weight>;

  Weight weight;

  INLINE typename Base::Row row(uint32 output) const {
    return {weight.at(output, 0), output < B::kOutputs ? int(output / B::kGroupOutputs) : -1};
  }

  INLINE typename Base::Column column(uint32 index) const {
    const int tap = index / B::kChannels;
    return {int(tap * B::kGroupChannels + index % B::kGroupChannels),
            tap < W::kTaps ? int(index % B::kChannels / B::kGroupChannels) : -2};
  }
};

// For the input gradient, as `WeightByTap`.
template <class W, class B, class Weight>
struct BundleWeightByTap : BlockDiagonal<B, Weight> {
  using Base = BlockDiagonal<B, Weight>;

  WeightByTap<W, B::kOutputs, B::kGroupChannels, Weight> by_tap;

  INLINE typename Base::Row row(uint32 index) const {
    const auto* data = by_tap.row(index);
    return {data, data ? int(index % B::kOutputs / B::kGroupOutputs) : -1};
  }

  INLINE typename Base::Column column(uint32 channel) const {
    return {int(channel % B::kGroupChannels), int(channel / B::kGroupChannels)};
  }
};

template <class T, class W, class B, bool kIsForward, class Place, class Source, class Weight,
          class Epilogue>
INLINE void convolve_groups(Place place, int rows, Source source, Weight weight,
                            Epilogue epilogue) {
  constexpr int kDepth = kIsForward ? B::kChannels : B::kOutputs;
  using Left = Windows<W, kDepth, BundleChannels<kDepth, Source>>;
  const Weight own{weight.at(place.bundle * B::kOutputs, 0)};
  const Phase<W> phase(place.part);
  const int pixels = rows * phase.kPositions;
  const auto multiply = [&](auto right) {
    matmul_by_rows<T>(
        place, place.part / phase.kPhases, pixels, phase.taps() * kDepth,
        GatheredOperand<true, Left>{{{source, place.bundle}, pixels, phase}}, right,
        [&](int pixel) { return phase.whole_pixel(pixel); }, epilogue);
  };
  if constexpr (kIsForward) {
    multiply(GatheredOperand<true, BundleWeight<W, B, Weight>>{{{}, own}});
  } else {
    multiply(GatheredOperand<false, BundleWeightByTap<W, B, Weight>>{{{}, {own, phase}}});
  }
}

// Computes a bundle's dense gradient, and keeps the blocks on its diagonal.
template <class T, class W, class B, class Image, class Grad, class Sink>
INLINE void groups_weight_gradient(Block block, int rows, int part_pixels, Image image, Grad grad,
                                   Sink sink) {
  using Right = Windows<W, B::kChannels, BundleChannels<B::kChannels, Image>>;
  constexpr int kBundles = Grad::kWidth / B::kOutputs;
  constexpr int kTilesAcross = divide_up(Right::kStride, T::kColumns);
  constexpr int kTiles = divide_up(B::kOutputs, T::kRows) * kTilesAcross;
  const int part = block.index / (kBundles * kTiles);
  const int bundle = block.index / kTiles % kBundles;
  const int tile = block.index % kTiles;
  const int pixels = rows * W::kPositions;
  const int first = min(part * part_pixels, pixels);
  const auto epilogue = [&](uint32 output, uint32 column) {
    const bool is_kept =
        column % B::kChannels / B::kGroupChannels == output % B::kOutputs / B::kGroupOutputs;
    const int64 tap = (int64{part} * Grad::kWidth + output) * W::kTaps + column / B::kChannels;
    return [is_kept, start = sink(tap * B::kGroupChannels + column % B::kGroupChannels)] {
      return [is_kept, finish = start()](const Vec4<Real>& vec4) {
        if (is_kept) {
          finish(vec4);
        }
      };
    };
  };
  tile_matmul<T, false>(MatrixOperand<false, Grad>{grad, pixels},
                        GatheredOperand<false, Right>{{{image, bundle}, pixels}},
                        bundle * B::kOutputs + tile / kTilesAcross * T::kRows,
                        tile % kTilesAcross * T::kColumns, (bundle + 1) * B::kOutputs,
                        Right::kStride, first, first + min(part_pixels, pixels - first), epilogue);
}
