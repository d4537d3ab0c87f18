// The MMA strategy for any GPU: a tile's sums are in the registers of warps that work alone.
//
// The warps split the tile and, where it is small, each slice's depth too, as planes.
#pragma once

#include "operand.cuh"
#include "warp_matmul.cuh"

// Padding spreads the addresses of each kind of fragment load over all the banks. A swizzle does so
// in no more room than the values, for a few more instructions.
template <class T, int kOuter, int kDepth, bool kContiguous, bool kIsSwizzled = false>
struct WarpTile : TileShape<kOuter, kDepth, kContiguous> {
  static constexpr int kGrain = sizeof(T) == 2 || (sizeof(T) == 4 && !kContiguous) ? 8 : 4;
  static constexpr int kStride = WarpTile::kColumns + (kIsSwizzled ? 0 : kGrain);
  static constexpr int kSize = WarpTile::kRows * kStride;
  static constexpr int kSwizzled = kIsSwizzled * ((kStride - kGrain) % (128 / sizeof(T)));

  T* data;

  INLINE explicit WarpTile(T* data) : data(data) {}

  INLINE T* piece(int own_row, int more_rows, int column) const {
    return kContiguous ? from(own_row, column).at(more_rows, 0)
                       : from(column, own_row).at(0, more_rows);
  }

  INLINE auto from(int outer, int depth) const {
    return StridedTile<T, kStride, kContiguous, kSwizzled>{data}.from(outer, depth);
  }
};

// What `TileSum` asks of an MMA strategy, for each slice: `receive` once a thread's own copies have
// arrived, and `add` once everyone's have. Then the stage of the slice `kStages - kAhead` back is
// free, and `add` starts to fill it: `b` first.
template <class T, bool kAIsContiguous, bool kBIsContiguous, class Unit = typename T::Unit>
class MmaStrategy {
 public:
  using Element = typename Unit::Element;
  using TileA = WarpTile<Element, T::kRows, T::kDepth, kAIsContiguous, T::kIsSwizzled>;
  using TileB = WarpTile<Element, T::kColumns, T::kDepth, kBIsContiguous, T::kIsSwizzled>;
  using RouteB = DirectRoute;
  static constexpr int kAhead = T::kStages - 1;

  INLINE void receive() {}

  template <class LoadB, class LoadA>
  INLINE void add(TileA a, TileB b, LoadB load_b, LoadA load_a) {
    load_b();
    load_a();
    const auto own_a = a.from(first_row(), plane() * Unit::kStep);
    const auto own_b = b.from(first_column(), plane() * Unit::kStep);
#pragma unroll
    for (int depth = 0; depth < T::kDepth; depth += T::kPlanes * Unit::kStep) {
      Unit::accumulate(sums_, own_a.from(0, depth), own_b.from(0, depth));
    }
  }

  INLINE void finish() {}

  // visit(index, sum&), after `finish`.
  template <class Visit>
  INLINE void for_each_sum(Visit visit) {
#pragma unroll
    for (int index = 0; index < kM * kN * 4; ++index) {
      visit(index, sums_[index / (kN * 4)][index / 4 % kN][index % 4]);
    }
  }

  // The next band, to place(row, column), in which the planes lie one under another.
  template <class Place>
  INLINE void store(Place place) {
    const int top = (plane() * T::kRows + first_row()) / T::kBands;
#pragma unroll
    for (int m = 0; m < 2 * kM / T::kBands; ++m) {
#pragma unroll
      for (int n = 0; n < kN; ++n) {
        Real* pair = &sums_[m / 2][n][m % 2 * 2];
        store_pair(place(top + Unit::template row<2 * kM, TileA>(m),
                         first_column() + Unit::template column<2 * kN, TileB>(2 * n)),
                   pair[0], pair[1]);
        if constexpr (T::kBands == 2) {
          pair[0] = sums_[(m + kM) / 2][n][m % 2 * 2];
          pair[1] = sums_[(m + kM) / 2][n][m % 2 * 2 + 1];
        }
      }
    }
  }

 private:
  static constexpr int kM = T::kWarpRows / 16;
  static constexpr int kN = T::kWarpColumns / 8;

  static INLINE int plane() { return own_warp() / T::kWarpsInPlane; }
  static INLINE int first_column() { return own_warp() % T::kWarpsAcross * T::kWarpColumns; }

  static INLINE int first_row() {
    return own_warp() % T::kWarpsInPlane / T::kWarpsAcross * T::kWarpRows;
  }

  Real sums_[kM][kN][4] = {};
};
