// A convolution whose groups have multiples of 8 channels: an implicit GEMM for each, in one job.
#pragma once

#include "convolution.cuh"

// As `PartialSumsPlace`, where no block's columns leave their group. `first_column` counts within
// the group, as the matmul does, and `column` within the whole result, as the epilogue does.
template <int kAcross, int kVec4S, int kGroups>
struct GroupPlace {
  using Grid = ThreadGrid<kAcross>;
  static constexpr int kGroupColumns = 4 * kVec4S / kGroups;
  static constexpr int kBlocksAGroup = divide_up(kGroupColumns, 4 * kAcross);

  int part;
  int group;
  int first_column;

  INLINE explicit GroupPlace(Block block)
      : part(block.index / (kGroups * kBlocksAGroup)),
        group(block.index / kBlocksAGroup % kGroups),
        first_column(block.index % kBlocksAGroup * kAcross * 4) {}

  INLINE int column() const { return group * kGroupColumns + first_column + Grid::across() * 4; }
  INLINE bool has_column() const { return column() < (group + 1) * kGroupColumns; }

  template <class PartialSums, class Part>
  INLINE void publish(const PartialSums& sums, Part* parts) const {
    const Part total = merge_down<Grid>(sums.closed());
    if (Grid::down() == 0 && has_column()) {
      parts[int64{part} * kVec4S + column() / 4] = total;
    }
  }
};

// One group's channels of an image, for `Windows` to gather.
template <int kChannels, class Image>
struct GroupChannels {
  using Element = typename Image::Element;
  static constexpr int kWidth = kChannels;
  static constexpr int kStride = kChannels;

  Image image;
  int group;

  INLINE Element* at(int row, int column) const {
    return image.at(row, group * kChannels + column);
  }
};

// `kOutputs` and `kChannels` are a group's.
template <class T, class W, int kOutputs, int kChannels, bool kIsForward, class Place, class Source,
          class Weight, class Epilogue>
INLINE void convolve_groups(Place place, int rows, Source source, Weight weight,
                            Epilogue epilogue) {
  const Weight own_weight{weight.at(place.group * kOutputs, 0)};
  const GroupChannels<kIsForward ? kChannels : kOutputs, Source> own{source, place.group};
  if constexpr (kIsForward) {
    convolve<T, W, kOutputs, kChannels>(place, rows, own, own_weight, epilogue);
  } else {
    convolve_input_gradient<T, W, kOutputs, kChannels>(place, rows, own, own_weight, epilogue);
  }
}

template <class T, class W, int kOutputs, int kChannels, class Image, class Grad, class Sink>
INLINE void groups_weight_gradient(Block block, int rows, int part_pixels, Image image, Grad grad,
                                   Sink sink) {
  using Right = Windows<W, kChannels, GroupChannels<kChannels, Image>>;
  constexpr int kGroups = Grad::kWidth / kOutputs;
  constexpr int kTilesAcross = divide_up(Right::kStride, T::kColumns);
  constexpr int kTiles = divide_up(kOutputs, T::kRows) * kTilesAcross;
  const int part = block.index / (kGroups * kTiles);
  const int group = block.index / kTiles % kGroups;
  const int tile = block.index % kTiles;
  const int pixels = rows * W::kPositions;
  const int first = min(part * part_pixels, pixels);
  const int64 first_output = int64{part} * Grad::kWidth;
  tile_matmul<T, false>(
      MatrixOperand<false, Grad>{grad, pixels},
      GatheredOperand<false, Right>{{{image, group}, pixels}},
      group * kOutputs + tile / kTilesAcross * T::kRows, tile % kTilesAcross * T::kColumns,
      (group + 1) * kOutputs, Right::kStride, first, first + min(part_pixels, pixels - first),
      [&](int row, int column) { return sink((first_output + row) * Right::kStride + column); });
}
