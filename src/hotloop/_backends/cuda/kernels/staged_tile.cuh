// What the kernels share whose warpgroups each finish tiles of their own. A tile's sums are rounded
// to half precision on their way through shared memory, where a 2x2 max pooling may follow.
#pragma once

#include "pooling.cuh"
#include "warpgroup.cuh"

// A block's `PartialSumsPlace`, as `finish_rows` needs it for one warpgroup.
template <class Place>
struct WarpgroupPlace : Place {
  struct Grid {
    static constexpr int kAcross = Place::Grid::kAcross;
    static constexpr int kDown = kWarpgroup / kAcross;

    static INLINE int across() { return Place::Grid::across(); }
    static INLINE int down() { return threadIdx.x % kWarpgroup / kAcross; }
  };
};

// Brings an epilogue's other inputs to the L2 cache while the tile is multiplied. Else all blocks
// would wait for memory at the same time. prefetch(row, column) asks for 64 columns.
template <int kRows, class Place, class RowOf, class Prefetch>
INLINE void prefetch_rows(Place place, RowOf row_of, Prefetch prefetch) {
  constexpr int kLines = Place::Grid::kAcross / 16;
#pragma unroll
  for (int first = 0; first < kRows * kLines; first += kWarpgroup) {
    const uint32 index = first + threadIdx.x % kWarpgroup;
    if (const int row = index < kRows * kLines ? row_of(index / kLines) : -1; row >= 0) {
      prefetch(row, place.first_column + index % kLines * 64);
    }
  }
}

// The `n`th 16 columns of a warp's sums, as four matrices for `store_matrices`.
INLINE void round_matrices(uint32 (&words)[4], const float* sums, int n) {
#pragma unroll
  for (int w = 0; w < 4; ++w) {
    words[w] = round_to_half_pair(sums[8 * n + 2 * w], sums[8 * n + 2 * w + 1]);
  }
}

// Of two neighbouring channels. Each half of `taps` keeps its winner in the two bits at `shift`.
INLINE void keep_larger_pair(uint32& largest, uint32& taps, uint32 pair, uint32 tap, int shift) {
  constexpr uint32 kBothHalves = 0x10001;
  const uint32 wins = pair_beats(pair, largest);
  const uint32 field = wins & (3 * kBothHalves << shift);
  largest = (pair & wins) | (largest & ~wins);
  taps = ((tap * kBothHalves << shift) & field) | (taps & ~field);
}

INLINE Vec4<int> taps_of_pairs(uint2 taps, int shift) {
  const auto at = [&](uint32 pair, int half) -> int { return (pair >> (shift + 16 * half)) & 3; };
  return {{at(taps.x, 0), at(taps.x, 1), at(taps.y, 0), at(taps.y, 1)}};
}
