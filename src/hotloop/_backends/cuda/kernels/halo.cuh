// Convolution with halos (spatial_tiles.cuh) on Hopper's warpgroups: forward and input gradient.
#pragma once

#include "row_loop.cuh"
#include "spatial_tiles.cuh"

// One tap's weights, for 64 channels of the result and one slot of the depth. They are the left
// operand, since the right one is read only once for all four warps.
template <class Element, bool kForward>
struct TapWeights;

template <bool kForward>
struct TapWeights<Half, kForward> {
  template <class Weight, class RowOf>
  static INLINE void start(int offset, Weight tap, int channel, int channels, RowOf row_of) {
    start_slots<kTileChannels, kThreads>(offset, tap, channel, channels, row_of);
  }

  template <int kSlots>
  static INLINE void prepare_halo(int) {}

  // `meanwhile` runs once the MMAs have started. Those before them are then waited for.
  template <class Meanwhile>
  static INLINE void multiply(float (&sums)[64], int offset, uint64 halo, Meanwhile meanwhile) {
    const uint64 weights = describe_slots(on_chip<char>(offset), 8 * kSlotBytes);
    wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < kSlotBytes; depth += kStepBytes) {
      start_shared_wgmma<!kForward, false>(
          sums, moved(weights, kForward ? depth : depth / 2 * kSlotBytes), moved(halo, depth));
    }
    wgmma_commit();
    meanwhile();
    wgmma_wait<1>();
  }
};

// In tf32 they go through the registers, where they are rounded, and transposed if need be.
template <bool kForward>
struct TapWeights<float, kForward> {
  static constexpr int kSlotChannels = kSlotBytes / sizeof(float);
  static constexpr int kTwist = 2;  // which spreads a transposed fragment over all the banks

  template <class Weight, class RowOf>
  static INLINE void start(int offset, Weight tap, int channel, int channels, RowOf row_of) {
    if constexpr (kForward) {
      start_slots<kTileChannels, kThreads>(offset, tap, channel, channels, row_of);
    } else {
#pragma unroll
      for (int half = 0; half < kTileChannels; half += kSlotChannels) {
        start_slots<kSlotChannels, kThreads, kTwist>(offset + half * kSlotBytes, tap,
                                                     channel + half, channels, row_of);
      }
    }
  }

  // Each thread rounds what it has copied.
  template <int kSlots>
  static INLINE void prepare_halo(int offset) {
    for_own_pieces<kSlots, kWarpgroup>([&](int, int, int place) {
      uint4& words = *on_chip<uint4>(offset + place);
      words = rounded_to_tf32(words.x, words.y, words.z, words.w);
    });
  }

  static INLINE void load_fragment(uint32 (&words)[4], int offset, int step) {
    const int first = own_warp() % 4 * 16;
    if constexpr (kForward) {
      const int lane = threadIdx.x % kWarp;
      load_matrices(words,
                    on_chip<char>(offset + swizzled(first + lane % 16, 2 * step + lane / 16)));
    } else {
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const int channel = first + lane_row() + w % 2 * 8;
        const int place = swizzled<kTwist>(channel / kSlotChannels * kSlotChannels + lane_column(),
                                           channel % kSlotChannels / 4);
        words[w] =
            on_chip<uint32>(offset + place + (8 * step + w / 2 * 4) * kSlotBytes)[channel % 4];
      }
    }
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      words[w] = round_to_tf32(words[w]);
    }
    pin(words);
  }

  template <class Meanwhile>
  static INLINE void multiply(float (&sums)[64], int offset, uint64 halo, Meanwhile meanwhile) {
    constexpr int kSteps = kSlotBytes / kStepBytes;
    uint32 fragments[kSteps][4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      load_fragment(fragments[step], offset, step);
    }
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      start_tf32_wgmma(sums, fragments[step], moved(halo, step * kStepBytes));
    }
    wgmma_commit();
    meanwhile();
    wgmma_wait<0>();
  }
};

// A block computes 64 channels of two groups, one for each warpgroup.
//
// Each slot of the depth has one halo, and the weights of its taps stream through a ring. While a
// block waits for a halo or runs its epilogue, a second one has the multiprocessor. If there is
// none, the block has two `kHalos`, and copies the next while it multiplies.
template <class C, int kStages, int kHalos, bool kForward, int kOutputs, int kChannels, class Place,
          class Image, class Weight, class Epilogue>
INLINE void convolve_halos(Place place, int rows, Image image, Weight weight, Epilogue epilogue) {
  using Weights = TapWeights<typename Image::Element, kForward>;
  constexpr int kSlotChannels = kSlotBytes / sizeof(typename Image::Element);
  constexpr int kChunks = divide_up(Image::kStride, kSlotChannels);
  constexpr int kAhead = kStages - 2;
  const int first_group = 2 * place.part;
  if (first_group >= C::groups(rows)) {
    return;
  }
  const int side = threadIdx.x / kWarpgroup;
  const auto halo = [&](uint32 chunk) -> int { return (chunk % kHalos * 2 + side) * C::kBytes; };
  const auto start_halo = [&](int chunk) {
    start_slots<C::kSlots, kWarpgroup>(
        halo(chunk), image, chunk * kSlotChannels, Image::kStride,
        [&](int slot) { return C::halo_pixel(rows, first_group + side, slot); });
  };
  const auto ring = [](uint32 step) -> int {
    return 2 * kHalos * C::kBytes + step % kStages * kWeightBytes;
  };
  const auto start_weights = [&](uint32 step) {
    if (step < kChunks * C::kTaps) {
      const int depth = step / C::kTaps * kSlotChannels;
      const int output = kForward ? place.first_column : depth;
      const Weight tap{weight.at(0, step % C::kTaps * kChannels)};
      Weights::start(ring(step), tap, kForward ? depth : place.first_column, kChannels,
                     [&](int slot) { return output + slot < kOutputs ? output + slot : -1; });
    }
    close_copy_group();
  };

  float sums[kGroupPositions / 2] = {};
  const auto finish_multiplying = [&] {
    wgmma_wait<0>();
    pin(sums);
    __syncthreads();
  };
#pragma unroll
  for (int step = 0; step < kAhead; ++step) {
    start_weights(step);
  }
#pragma unroll 1
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    if (kHalos == 1 || chunk == 0) {
      start_halo(chunk);
      close_copy_group();
      wait_for_copies<0>();
    } else {
      static_assert(kHalos == 1 || kAhead < C::kTaps);
      wait_for_copies<kAhead - 1>();
    }
    Weights::template prepare_halo<C::kSlots>(halo(chunk));
#pragma unroll 1
    for (uint32 tap = 0; tap < C::kTaps; ++tap) {
      const int step = chunk * C::kTaps + tap;
      wait_for_copies<kAhead - 1>();
      publish_to_warpgroups();
      // This step's weights have arrived for all, and all have finished the step before last.
      __syncthreads();
      const int shifted = halo(chunk) + C::tap_bytes(tap / C::X::kKernel, tap % C::X::kKernel);
      Weights::multiply(sums, ring(step), describe_slots(on_chip<char>(shifted), C::kRunBytes),
                        [&] {
                          if (kHalos == 2 && tap == 1 && chunk + 1 < kChunks) {
                            start_halo(chunk + 1);
                          }
                          start_weights(step + kAhead);
                        });
    }
    if constexpr (kHalos == 1) {
      finish_multiplying();
    }
  }
  if constexpr (kHalos == 2) {
    finish_multiplying();
  }

  constexpr int kSumStride = kTileChannels + 4;
  float* totals = on_chip<float>(0);
  float* own = totals + (side * kGroupPositions + 2 * lane_column()) * kSumStride +
               own_warp() % 4 * 16 + lane_row();
#pragma unroll
  for (int i = 0; i < kGroupPositions / 2; ++i) {
    own[(i / 4 * 8 + i % 2) * kSumStride + i % 4 / 2 * 8] = sums[i];
  }
  __syncthreads();
  finish_rows<2 * kGroupPositions>(
      place,
      [=](int index) { return load_vec4(totals + index * kSumStride + Place::Grid::across() * 4); },
      [&](uint32 index) {
        return C::pixel(rows, first_group + index / kGroupPositions, index % kGroupPositions);
      },
      epilogue);
}
