// A fused region (a fused MLP): each warp takes 16 rows through many layers, forward and back, in
// its registers.
//
// The weights lie in shared memory, so the warps never wait for each other on the way. What is
// needed later is stashed in shared memory, or else goes to memory. A weight's gradient sums over
// the rows of all the warps: after a barrier, each computes its own part of it from the stash.
#pragma once

#include "fetch.cuh"
#include "layer_gradient.cuh"
#include "lookup.cuh"
#include "pointwise.cuh"
#include "random.cuh"
#include "row_tile.cuh"

INLINE void add_to(double2& total, double2 part) {
  total = {total.x + part.x, total.y + part.y};
}

// A barrier after stores to shared memory that other warps' matmuls read. Only warpgroups need the
// fence, which waits for all of a warp's accesses to memory.
template <bool kUsesWarpgroups>
INLINE void block_barrier() {
  if constexpr (kUsesWarpgroups) {
    publish_to_warpgroups();
  }
  __syncthreads();
}

// The fused plan's loop. Each iteration takes `kRowTiles` row tiles, with `kTeam` warps for each.
// A block calls begin(index) once, and then body(warp, index, next_index), with the indices that
// `gather_row_tile` wants.
template <int kRowTiles, int kTeam, class Begin, class Body>
INLINE void for_each_iteration(Block block, int rows, BatchOrder order, Begin begin, Body body) {
  constexpr int kRows = kRowTiles * kFragmentSize;
  const int row_tile = own_warp() / kTeam;
  const auto warp_at = [=](int first) { return WarpRows{first + kFragmentSize * row_tile}; };
  uint32 index = order[row_to_gather(warp_at(block.index * kRows), rows)];
  begin(index);
#pragma unroll 1
  for (int first = block.index * kRows; first < rows; first += block.count * kRows) {
    const uint32 next_index = order[row_to_gather(warp_at(first + block.count * kRows), rows)];
    body(warp_at(first), index, next_index);
    index = next_index;
  }
}
