// The weight gradient of a 3x3 convolution of up to 32 channels, in half precision on Hopper.
//
// Slots of 64 channels would be mostly zeros. So the halo lies as [row][8 channels][pixel], where a
// column of the kernel is one operand of all its three taps' channels. The output gradient is the
// other, and goes through the registers. After a 2x2 max pooling it is spread out there, from the
// pooled gradient and the choices, and so is never stored.
//
// Each warpgroup sums every nth spatial tile, of `kDown` by 16 positions, for 64 outputs.
#pragma once

#include "warpgroup.cuh"
#include "window.cuh"

template <class W, int kDown, bool kIsPooled, class Image>
struct NarrowStage {
  using Y = typename W::Y;
  using X = typename W::X;
  static constexpr int kOutputs = 64;
  static constexpr int kAcross = 16;
  static constexpr int kSide = kIsPooled ? 2 : 1;
  static constexpr int kTilesDown = divide_up(Y::kPositions, kDown);
  static constexpr int kTilesAcross = divide_up(X::kPositions, kAcross);
  static constexpr int kPieces = Image::kStride / 8;
  static constexpr int kPitch = kAcross + 2;
  static constexpr int kHaloPixels = (kDown + 2) * kPitch;
  static constexpr int kGradPixels = kDown / kSide * (kAcross / kSide);
  // The padding spreads a fragment over all the banks.
  static constexpr int kGradStride = kOutputs + 8;
  static constexpr int kChoiceStride = kOutputs + 16;
  static constexpr int kGrads = kHaloPixels * kPieces * 16;
  static constexpr int kChoices = kGrads + kGradPixels * kGradStride * sizeof(Half);
  static constexpr int kBytes = kChoices + kIsPooled * kGradPixels * kChoiceStride;

  int offset;

  INLINE char* halo(int y, int piece, int x) const {
    return on_chip<char>(offset + ((y * kPieces + piece) * kPitch + x) * 16);
  }

  INLINE uint16* grads(int pixel) const {
    return on_chip<uint16>(offset + kGrads) + pixel * kGradStride;
  }

  INLINE uint8* choices(int pixel) const {
    return on_chip<uint8>(offset + kChoices) + pixel * kChoiceStride;
  }

  // visit(pixel, piece), for this thread's of the `kEach` pieces that each pixel has.
  template <int kPixels, int kEach, class Visit>
  static INLINE void for_own(Visit visit) {
#pragma unroll
    for (int first = 0; first < kPixels * kEach; first += kWarpgroup) {
      if (const uint32 index = first + threadIdx.x % kWarpgroup; index < kPixels * kEach) {
        visit(index / kEach, index % kEach);
      }
    }
  }

  template <class Grad, class Choices>
  INLINE void start(uint32 tile, int first_output, Image image, Grad grad, Choices choices) const {
    const int row = tile / (kTilesDown * kTilesAcross);
    const uint32 top = tile / kTilesAcross % kTilesDown * kDown;
    const uint32 left = tile % kTilesAcross * kAcross;
    for_own<kHaloPixels, kPieces>([&](uint32 pixel, int piece) {
      const int y = Y::origin(top + pixel / kPitch);
      const int x = X::origin(left + pixel % kPitch);
      start_copy(halo(pixel / kPitch, piece, pixel % kPitch),
                 image.at(W::source_pixel(row, y, x), 8 * piece),
                 Y::has_source(y) && X::has_source(x));
    });
    for_own<kGradPixels, kOutputs / 8>([&](uint32 pixel, int piece) {
      constexpr int kHeight = Y::kPositions / kSide;
      constexpr int kWidth = X::kPositions / kSide;
      const int y = top / kSide + pixel / (kAcross / kSide);
      const int x = left / kSide + pixel % (kAcross / kSide);
      const int source = (row * kHeight + y) * kWidth + x;
      const int output = first_output + 8 * piece;
      const bool is_inside = y < kHeight && x < kWidth && output < Grad::kStride;
      start_copy(grads(pixel) + 8 * piece, grad.at(source, output), is_inside);
      if constexpr (kIsPooled) {
        start_copy<8, true>(this->choices(pixel) + 8 * piece, choices.at(source, output),
                            is_inside);
      }
    });
  }

  // The output gradient at the tile's rows `y` and `y + 1`.
  INLINE void load_fragments(uint32 (&fragments)[2][4], int y) const {
    const int first = own_warp() % 4 * 16;
    if constexpr (kIsPooled) {
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const int pixel = y / 2 * (kAcross / 2) + w / 2 * 4 + lane_column();
        const int output = first + w % 2 * 8 + lane_row();
        const uint64 window = uint64{grads(pixel)[output]} << (16 * choices(pixel)[output]);
        fragments[0][w] = window;
        fragments[1][w] = window >> 32;
      }
    } else {
      const int lane = threadIdx.x % kWarp;
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const int pixel = (y + n) * kAcross + lane / 16 * 8 + lane % 8;
        load_matrices_transposed(fragments[n], grads(pixel) + first + lane / 8 % 2 * 8);
      }
    }
  }

  // Columns past the three taps' channels read whatever follows, and are of no use.
  template <int kSums>
  INLINE void multiply(float (&sums)[3][kSums]) const {
#pragma unroll 1
    for (int y = 0; y < kDown; y += 2) {
      uint32 fragments[2][4];
      load_fragments(fragments, y);
      pin(fragments[0]);
      pin(fragments[1]);
      const uint64 pixels = describe_operand(halo(y, 0, 0), kPitch * 16, 8 * 16);
      wgmma_fence();
#pragma unroll
      for (int n = 0; n < 6; ++n) {
        start_wgmma<true, kHalfIsBfloat16>(Columns<2 * kSums>{}, sums[n % 3], fragments[n / 3],
                                           moved(pixels, (n / 3 * kPieces * kPitch + n % 3) * 16),
                                           true);
      }
      wgmma_commit_and_wait();
    }
  }
};

// The first warpgroup gets the sums of all.
template <int kSums>
INLINE void add_up_warpgroups(float (&sums)[3][kSums]) {
  float* passed = on_chip<float>(0) + threadIdx.x % kWarpgroup;
#pragma unroll 1
  for (int other = 1; other < kThreads / kWarpgroup; ++other) {
    __syncthreads();
    if (own_warpgroup() == other) {
#pragma unroll
      for (int i = 0; i < 3 * kSums; ++i) {
        passed[i * kWarpgroup] = sums[i / kSums][i % kSums];
      }
    }
    __syncthreads();
    if (own_warpgroup() == 0) {
#pragma unroll
      for (int i = 0; i < 3 * kSums; ++i) {
        sums[i / kSums][i % kSums] += passed[i * kWarpgroup];
      }
    }
  }
}

// Overwrites its block's copy of the gradient. `kColumns` is at least three times the channels.
template <class W, int kDown, int kColumns, bool kIsPooled, class Image, class Grad, class Choices>
INLINE void narrow_weight_gradient(Block block, int rows, Image image, Grad grad, Choices choices,
                                   Real* copies) {
  using Stage = NarrowStage<W, kDown, kIsPooled, Image>;
  static_assert(sizeof(*image.data) == sizeof(Half) && sizeof(*grad.data) == sizeof(Half));
  constexpr int kBlocksAcross = divide_up(Grad::kWidth, Stage::kOutputs);
  const int first_output = block.index % kBlocksAcross * Stage::kOutputs;
  const int part = block.index / kBlocksAcross;
  const int parts = block.count / kBlocksAcross;
  const int tiles = rows * Stage::kTilesDown * Stage::kTilesAcross;
  const int apart = parts * (kThreads / kWarpgroup);
  const auto stage = [](int which) { return Stage{(2 * own_warpgroup() + which) * Stage::kBytes}; };

  float sums[3][kColumns / 2] = {};
  int which = 0;
#pragma unroll 1
  for (int tile = own_warpgroup() * parts + part - apart; tile < tiles; tile += apart) {
    wait_for_copies<0>();
    publish_to_warpgroups();
    sync_warpgroup();
    if (tile + apart < tiles) {
      stage(which ^ 1).start(tile + apart, first_output, image, grad, choices);
      close_copy_group();
    }
    if (tile >= 0) {
      stage(which).multiply(sums);
    }
    which ^= 1;
  }
#pragma unroll
  for (int across = 0; across < 3; ++across) {
    pin(sums[across]);
  }
  add_up_warpgroups(sums);

  const Rows<Real, W::kTaps * Image::kStride> copy{copies};
#pragma unroll
  for (int n = 0; n < 9 * Stage::kPieces; ++n) {
    const int tap = n / Stage::kPieces;
    const float* own = sums[tap % 3] + 4 * (tap / 3 * Stage::kPieces + n % Stage::kPieces);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int output = first_output + own_warp() * 16 + 8 * half + lane_row();
      if (own_warpgroup() == 0 && output < Grad::kWidth) {
        store_pair(copy.at(part * Grad::kWidth + output, 8 * n + 2 * lane_column()), own[2 * half],
                   own[2 * half + 1]);
      }
    }
  }
}
