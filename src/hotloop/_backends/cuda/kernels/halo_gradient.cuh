// The weight gradient of a 3x3 convolution, with halos (spatial_tiles.cuh).
//
// A block computes 64 outputs by 64 channels of all taps, three taps in each third of its threads,
// over every nth group. It overwrites its part's copy of the gradient.
#pragma once

#include "spatial_tiles.cuh"

template <class C, class Image, class Grad>
struct GradientTile {
  static constexpr int kAcross = divide_up(Image::kStride, kTileChannels);
  static constexpr int kTiles = divide_up(Grad::kWidth, kTileChannels) * kAcross;

  int first_output;
  int first_channel;
  int part;
  int parts;
  int steps;

  INLINE GradientTile(Block block, int rows)
      : first_output(block.index % kTiles / kAcross * kTileChannels),
        first_channel(block.index % kAcross * kTileChannels),
        part(block.index / kTiles),
        parts(block.count / kTiles),
        steps(divide_up(C::groups(rows) - part, parts)) {}

  INLINE int group(int step) const { return step * parts + part; }

  // Two neighbouring channels. `output` and `channel` count from the tile's first.
  INLINE void store(Real* copies, int output, int tap, int channel, Real low, Real high) const {
    const Rows<Real, C::kTaps * Image::kStride> copy{copies};
    if (first_output + output < Grad::kWidth && first_channel + channel < Image::kStride) {
      const int column = tap * Image::kStride + first_channel + channel;
      store_pair(copy.at(part * Grad::kWidth + first_output + output, column), low, high);
    }
  }
};

// In half precision. `Mma` is a strategy that has the sums and the layout of a stage:
// `WarpgroupGradient` on Hopper, and else `WarpGradient`.
template <class Mma, int kStages, int kSharedBytes, class Image, class Grad>
INLINE void halo_weight_gradient(Block block, int rows, Image image, Grad grad, Real* copies) {
  using C = typename Mma::Tiles;
  constexpr int kAhead = Mma::ahead(kStages);
  static_assert(kStages * Mma::kStageBytes <= kSharedBytes);
  const GradientTile<C, Image, Grad> tile(block, rows);
  const auto ring = [](uint32 step) -> int { return step % kStages * Mma::kStageBytes; };
  Mma mma;
  const auto start_loading = [&](int step) {
    if (step < tile.steps) {
      mma.start_grads(ring(step), grad, rows, tile.group(step), tile.first_output);
      mma.start_halo(ring(step), image, rows, tile.group(step), tile.first_channel);
    }
    close_copy_group();
  };

#pragma unroll 1
  for (int step = 0; step < kAhead; ++step) {
    start_loading(step);
  }
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step) {
    wait_for_copies<kAhead - 1>();
    mma.receive(ring(step));
    __syncthreads();
    mma.multiply(ring(step), [&] { start_loading(step + kAhead); });
  }
  mma.for_each_pair([&](int output, int tap, int channel, Real low, Real high) {
    tile.store(copies, output, tap, channel, low, high);
  });
}
