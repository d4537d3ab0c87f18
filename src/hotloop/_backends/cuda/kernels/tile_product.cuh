// The tile primitive: a block computes one tile of a * b, and hands it to an epilogue by quads.
//
// Slices of the depth stream through a ring of buffers in shared memory. The warps split the tile
// and, where it is small, each slice's depth too. Their sums meet in shared memory, in a fixed
// order, which also gives the epilogue whole rows to load and store.
#pragma once

#include "common.cuh"
#include "lines.cuh"
#include "warp_product.cuh"

template <class Unit_, int kRows_, int kColumns_, int kDepth_, int kWarpRows_, int kWarpColumns_,
          int kStages_>
struct Tiling {
  using Unit = Unit_;
  static constexpr int kRows = kRows_;
  static constexpr int kColumns = kColumns_;
  static constexpr int kDepth = kDepth_;  // of a slice
  static constexpr int kWarpRows = kWarpRows_;
  static constexpr int kWarpColumns = kWarpColumns_;
  static constexpr int kStages = kStages_;
  static constexpr int kWarpsAcross = kColumns / kWarpColumns;
  static constexpr int kWarpsInPlane = kRows / kWarpRows * kWarpsAcross;
  static constexpr int kPlanes = kWarps / kWarpsInPlane;
  static constexpr int kSumStride = kColumns + 8;

  static_assert(kDepth % (kPlanes * Unit::kStep) == 0);
};

// One slice of an operand in shared memory.
template <class T, int kOuter, int kDepth, bool kDepthIsContiguous_>
struct SharedTile {
  static constexpr bool kDepthIsContiguous = kDepthIsContiguous_;
  static constexpr int kRows = kDepthIsContiguous ? kOuter : kDepth;
  static constexpr int kColumns = kDepthIsContiguous ? kDepth : kOuter;
  // The padding spreads the addresses of each kind of fragment load over all the banks.
  static constexpr int kPadding = sizeof(T) == 2 || (sizeof(T) == 4 && !kDepthIsContiguous) ? 8 : 4;
  static constexpr int kStride = kColumns + kPadding;
  static constexpr int kSize = kRows * kStride;

  T* data;

  INLINE auto from(int outer, int depth) const {
    return StridedTile<T, kStride, kDepthIsContiguous>{data}.from(outer, depth);
  }
};

// Copies one slice after another of a matrix. All that does not change is worked out once, since
// the instructions of the main loop compete with the products for issue.
template <class Tile, class Matrix>
class MatrixLoader {
 public:
  INLINE MatrixLoader(Matrix matrix, int rows, int first_row, int first_column)
      : matrix_(matrix),
        source_(matrix.at(first_row + tile_row(), first_column + tile_column())),
        rows_left_(rows - first_row - tile_row()),
        columns_left_(matrix.stride() - first_column - tile_column()) {}

  INLINE void start_next(Tile tile) {
    Element* destination = tile.data + (tile_row() * Tile::kStride + tile_column());
#pragma unroll
    for (int row = 0; row < Tile::kRows; row += kRowsAtOnce) {
      if (Tile::kRows % kRowsAtOnce == 0 || row + tile_row() < Tile::kRows) {
        start_copy<Matrix::kPieceBytes, (Matrix::kPieceBytes < 16)>(
            destination + row * Tile::kStride, source_ + int64{row} * matrix_.stride(),
            row < rows_left_ && columns_left_ > 0);
      }
    }
    if constexpr (Tile::kDepthIsContiguous) {
      source_ += Tile::kColumns;
      columns_left_ -= Tile::kColumns;
    } else {
      source_ += int64{Tile::kRows} * matrix_.stride();
      rows_left_ -= Tile::kRows;
    }
  }

 private:
  using Element = typename Matrix::Element;
  static constexpr int kPiece = Matrix::kPieceBytes / sizeof(Element);
  static constexpr int kPiecesAcross = Tile::kColumns / kPiece;
  static constexpr int kRowsAtOnce = kThreads / kPiecesAcross;

  static INLINE int tile_row() { return threadIdx.x / kPiecesAcross; }
  static INLINE int tile_column() { return threadIdx.x % kPiecesAcross * kPiece; }

  Matrix matrix_;
  const Element* source_;
  int rows_left_;
  int columns_left_;
};

// An operand that lies in a `Rows` or the like. Everything past its `rows` rows and its stride
// reads as zero.
template <bool kDepthIsContiguous_, class Matrix>
struct MatrixOperand {
  static constexpr bool kDepthIsContiguous = kDepthIsContiguous_;

  Matrix matrix;
  int rows;

  template <class Tile>
  using Loader = MatrixLoader<Tile, Matrix>;

  template <class Tile>
  INLINE Loader<Tile> loader(int outer, int depth) const {
    return {matrix, rows, kDepthIsContiguous ? outer : depth, kDepthIsContiguous ? depth : outer};
  }
};

// The tile at (row, column), summed over depths from `first_depth` to `last_depth`, which is a
// whole number of slices or the operands' end.
template <class T, class A, class B>
class TileSum {
  using Element = typename T::Unit::Element;
  using TileA = SharedTile<Element, T::kRows, T::kDepth, A::kDepthIsContiguous>;
  using TileB = SharedTile<Element, T::kColumns, T::kDepth, B::kDepthIsContiguous>;

 public:
  INLINE TileSum(A a, B b, int row, int column, int first_depth, int last_depth)
      : slices_(divide_up(last_depth - first_depth, T::kDepth)),
        a_loader_(a.template loader<TileA>(row, first_depth)),
        b_loader_(b.template loader<TileB>(column, first_depth)) {}

  // With `kStartsEarly`, it does the waiting for the previous kernel, which must not write `b`.
  template <bool kStartsEarly>
  INLINE void fill_stages() {
    if constexpr (kStartsEarly) {
#pragma unroll 1
      for (int slice = 0; slice < min(slices_, T::kStages - 1); ++slice) {
        start_b(slice);
      }
      follow_previous_kernel();
    }
#pragma unroll 1
    for (int slice = 0; slice < T::kStages - 1; ++slice) {
      start_loading(slice, !kStartsEarly);
    }
  }

  // Leaves the sums in shared memory, for `total`.
  INLINE void multiply() {
    const int warp = own_warp();
    const int plane = warp / T::kWarpsInPlane;
    const int warp_row = warp % T::kWarpsInPlane / T::kWarpsAcross * T::kWarpRows;
    const int warp_column = warp % T::kWarpsAcross * T::kWarpColumns;
    constexpr int kM = T::kWarpRows / 16;
    constexpr int kN = T::kWarpColumns / 8;
    Real sums[kM][kN][4] = {};
#pragma unroll 1
    for (int slice = 0; slice < slices_; ++slice) {
      wait_for_copies<T::kStages - 2>();
      // This slice has arrived for every thread, and every warp has left the one before it.
      __syncthreads();
      start_loading(slice + T::kStages - 1, true);
      const auto own_a = TileA{stage(slice)}.from(warp_row, plane * T::Unit::kStep);
      const auto own_b =
          TileB{stage(slice) + TileA::kSize}.from(warp_column, plane * T::Unit::kStep);
#pragma unroll
      for (int depth = 0; depth < T::kDepth; depth += T::kPlanes * T::Unit::kStep) {
        T::Unit::accumulate(sums, own_a.from(0, depth), own_b.from(0, depth));
      }
    }
    __syncthreads();
#pragma unroll
    for (int m = 0; m < 2 * kM; ++m) {
#pragma unroll
      for (int n = 0; n < kN; ++n) {
        store_pair(shared_sum(plane, warp_row + T::Unit::template row<2 * kM, TileA>(m),
                              warp_column + T::Unit::template column<2 * kN, TileB>(2 * n)),
                   sums[m / 2][n][m % 2 * 2], sums[m / 2][n][m % 2 * 2 + 1]);
      }
    }
    __syncthreads();
  }

  static INLINE Quad<Real> total(int tile_row, int tile_column) {
    Quad<Real> total = load_quad(shared_sum(0, tile_row, tile_column));
#pragma unroll
    for (int other = 1; other < T::kPlanes; ++other) {
      const Quad<Real> part = load_quad(shared_sum(other, tile_row, tile_column));
      total = make_quad([&](int i) { return total[i] + part[i]; });
    }
    return total;
  }

 private:
  static INLINE Element* stage(uint32 slice) {
    return on_chip<Element>(0) + slice % T::kStages * (TileA::kSize + TileB::kSize);
  }

  static INLINE Real* shared_sum(int plane, int tile_row, int tile_column) {
    return on_chip<Real>(0) + (plane * T::kRows + tile_row) * T::kSumStride + tile_column;
  }

  INLINE void start_b(int slice) { b_loader_.start_next(TileB{stage(slice) + TileA::kSize}); }

  INLINE void start_loading(int slice, bool with_b) {
    if (slice < slices_) {
      a_loader_.start_next(TileA{stage(slice)});
      if (with_b) {
        start_b(slice);
      }
    }
    close_copy_group();
  }

  int slices_;
  typename A::template Loader<TileA> a_loader_;
  typename B::template Loader<TileB> b_loader_;
};

// A `TileSum`, of which epilogue(row, column)()(quad) gets each quad that is within `rows` and
// `columns`. Each of the first two calls may start loads; with `kStartsEarly`, the previous kernel
// must not write what the first one loads.
template <class T, bool kStartsEarly, class A, class B, class Epilogue>
INLINE void tile_product(A a, B b, int row, int column, int rows, int columns, int first_depth,
                         int last_depth, Epilogue epilogue) {
  TileSum<T, A, B> sum(a, b, row, column, first_depth, last_depth);
  constexpr int kQuadsAcross = T::kColumns / 4;
  constexpr int kRowsAtOnce = kThreads / kQuadsAcross;
  const int tile_column = threadIdx.x % kQuadsAcross * 4;
  const auto tile_row = [](int turn) -> int {
    return turn * kRowsAtOnce + threadIdx.x / kQuadsAcross;
  };
  const auto begin = [&](int turn) {
    return epilogue(min(row + tile_row(turn), rows - 1), min(column + tile_column, columns - 4));
  };
  const auto end = [&](int turn, const auto& finish) {
    if (tile_row(turn) < min(T::kRows, rows - row) && column + tile_column < columns) {
      finish(sum.total(tile_row(turn), tile_column));
    }
  };
  constexpr int kTurns = divide_up(T::kRows, kRowsAtOnce);
  // A small tile is soon done, so its epilogue's loads had better be under way.
  constexpr bool kIsSmall = kTurns <= 2;
  if constexpr (!kIsSmall) {
    sum.template fill_stages<kStartsEarly>();
    sum.multiply();
  }
#pragma unroll 1
  for (int turn = 0; turn < kTurns; turn += 2) {
    const auto first = begin(turn);
    const auto second = begin(turn + 1);
    if constexpr (kIsSmall) {
      sum.template fill_stages<kStartsEarly>();
    }
    const auto finish_first = first();
    const auto finish_second = second();
    if constexpr (kIsSmall) {
      sum.multiply();
    }
    end(turn, finish_first);
    if constexpr (kTurns > 1) {
      end(turn + 1, finish_second);
    }
  }
}

// The same with an epilogue of lines.cuh. The tile is the one at `place`.
template <class T, class Place, class A, class B, class Epilogue>
INLINE void product_by_lines(Place place, int lines, int depth, A a, B b, Epilogue epilogue) {
  const int first = place.part * T::kRows;
  if (first < lines) {
    using Sum = TileSum<T, A, B>;
    Sum sum(a, b, first, place.first_column, 0, depth);
    sum.template fill_stages<false>();
    sum.multiply();
    finish_lines<T::kRows>(
        place, [](int index) { return Sum::total(index, Place::Grid::across() * 4); },
        [&](int index) { return first + index < lines ? first + index : -1; }, epilogue);
  }
}
