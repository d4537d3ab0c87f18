// Convolution as implicit GEMM: the tile primitive, on operands that are gathered as they are
// copied to shared memory. Images are NHWC, and a weight is [outputs][taps][channels].
#pragma once

#include "dense.cuh"
#include "window.cuh"

// A matrix that exists nowhere: a row for each position, and `kChannels` columns for each tap.
//
// An image's channels are padded to 8. Of one with up to four, only 2 or 4 are taken, in smaller
// copies, so that a first layer does not multiply mostly zeros.
template <class W, int kChannels, class Image>
struct Windows {
  using Element = typename Image::Element;
  using Y = typename W::Y;
  using X = typename W::X;
  static constexpr int kRun = kChannels;
  static constexpr int kStride = divide_up(W::kTaps * kChannels, 8) * 8;
  static constexpr int kFarOutside = -(1 << 29);

  Image image;
  int lines;

  struct Row {
    int y;
    int x;
    int line;  // of the source at (y, x), if the walk has no gaps; or else of the image's first
  };

  struct Column {
    int y;
    int x;
    int channel;
  };

  static constexpr bool kHasGaps = Y::kSpacing * X::kSpacing > 1;

  INLINE Row row(int line) const {
    const auto position = W::position(line);
    const int y = Y::origin(position.y);
    const int x = X::origin(position.x);
    return {line < lines ? y : kFarOutside, x,
            W::source_line(position.row, kHasGaps ? 0 : y, kHasGaps ? 0 : x)};
  }

  INLINE Column column(uint32 index) const {
    const uint32 tap = index / kChannels;
    return {tap < W::kTaps ? Y::shift(tap / X::kKernel) : kFarOutside, X::shift(tap % X::kKernel),
            int(index % kChannels)};
  }

  INLINE bool has(Row row, Column column) const {
    return Y::has_source(row.y + column.y) && X::has_source(row.x + column.x);
  }

  INLINE const Element* at(Row row, Column column) const {
    const uint32 y = kHasGaps ? uint32(row.y + column.y) / Y::kSpacing : column.y;
    const uint32 x = kHasGaps ? uint32(row.x + column.x) / X::kSpacing : column.x;
    return image.at(row.line + y * X::kSources + x, column.channel);
  }
};

// A weight as the input gradient multiplies it: for each tap, a row for each (padded) output.
template <int kTaps, int kOutputs, int kChannels, class Weight>
struct WeightByTap {
  using Element = typename Weight::Element;
  using Row = const Element*;
  using Column = int;
  static constexpr int kRun = kChannels;
  static constexpr int kRowsATap = Rows<Real, kOutputs>::kStride;

  Weight weight;

  INLINE Row row(uint32 index) const {
    const int tap = index / kRowsATap;
    const int output = index % kRowsATap;
    return tap < kTaps && output < kOutputs ? weight.at(output, tap * kChannels) : nullptr;
  }

  INLINE Column column(int index) const { return index; }
  INLINE bool has(Row row, Column column) const { return row && column < kChannels; }
  INLINE const Element* at(Row row, Column column) const { return row + column; }
};

// Copies one slice after another of such a matrix, in which runs of `kRun` columns lie together.
template <class Tile, class Matrix>
class GatheringLoader {
 public:
  INLINE GatheringLoader(Matrix matrix, int first_row, int first_column)
      : matrix_(matrix), row_(first_row + Grid::down()), column_(first_column + tile_column()) {}

  // Either the rows or the column stay the same, and the compiler works those out once.
  INLINE void start_next(Tile tile) {
    Element* destination = tile.data + (Grid::down() * Tile::kStride + tile_column());
    const auto column = matrix_.column(column_);
#pragma unroll
    for (int down = 0; down < Tile::kRows; down += Grid::kDown) {
      if (Tile::kRows % Grid::kDown == 0 || down + Grid::down() < Tile::kRows) {
        const auto row = matrix_.row(row_ + down);
        start_copy<kPiece * sizeof(Element), kIsNarrow>(
            destination + down * Tile::kStride, matrix_.at(row, column), matrix_.has(row, column));
      }
    }
    if constexpr (Tile::kDepthIsContiguous) {
      column_ += Tile::kColumns;
    } else {
      row_ += Tile::kRows;
    }
  }

 private:
  using Element = typename Matrix::Element;
  static constexpr int kRunBytes = Matrix::kRun * sizeof(Element);
  static constexpr int kPiece = (kRunBytes < 16 ? kRunBytes : 16) / sizeof(Element);
  // Then the taps of a slice share their cache lines.
  static constexpr bool kIsNarrow = kRunBytes <= 128;
  using Grid = ThreadGrid<Tile::kColumns / kPiece>;

  static INLINE int tile_column() { return Grid::across() * kPiece; }

  Matrix matrix_;
  int row_;
  int column_;
};

template <bool kDepthIsContiguous_, class Matrix>
struct GatheredOperand {
  static constexpr bool kDepthIsContiguous = kDepthIsContiguous_;

  Matrix matrix;

  template <class Tile>
  using Loader = GatheringLoader<Tile, Matrix>;

  template <class Tile>
  INLINE Loader<Tile> loader(int outer, int depth) const {
    return {matrix, kDepthIsContiguous ? outer : depth, kDepthIsContiguous ? depth : outer};
  }
};

template <class T, class W, int kOutputs, int kChannels, class Place, class Image, class Weight,
          class Epilogue>
INLINE void convolve(Place place, int rows, Image image, Weight weight, Epilogue epilogue) {
  using Left = Windows<W, kChannels, Image>;
  const int lines = rows * W::kPositions;
  product_by_lines<T>(place, lines, Left::kStride, GatheredOperand<true, Left>{{image, lines}},
                      MatrixOperand<true, Weight>{weight, kOutputs}, epilogue);
}

template <class T, class W, int kOutputs, int kChannels, class Place, class Error, class Weight,
          class Epilogue>
INLINE void convolve_input_gradient(Place place, int rows, Error error, Weight weight,
                                    Epilogue epilogue) {
  using Left = Windows<W, Error::kStride, Error>;
  using Right = WeightByTap<W::kTaps, kOutputs, kChannels, Weight>;
  const int lines = rows * W::kPositions;
  product_by_lines<T>(place, lines, Left::kStride, GatheredOperand<true, Left>{{error, lines}},
                      GatheredOperand<false, Right>{{weight}}, epilogue);
}

template <class T, class W, int kChannels, class Image, class Error, class Sink>
INLINE void convolve_weight_gradient(Block block, int rows, int part_lines, Image image,
                                     Error error, Sink sink) {
  using Right = Windows<W, kChannels, Image>;
  const int lines = rows * W::kPositions;
  weight_gradient<T, false, Right::kStride>(
      block, lines, part_lines, GatheredOperand<false, Right>{{image, lines}}, error, sink);
}
