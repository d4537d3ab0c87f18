// Convolution with halos (spatial_tiles.cuh): forward and input gradient.
//
// `Mma` is a strategy that has the sums and the layout of the operands: `WarpgroupHalos` on Hopper,
// and else `WarpHalos`.
#pragma once

#include "pooling.cuh"
#include "spatial_tiles.cuh"

constexpr int kHaloSumStride = kTileChannels + 4;

// A block's sums go through shared memory, a band of positions at a time. The pixel of each row of
// the epilogue is worked out by one thread, for all.
template <class Mma, bool kPools>
struct HaloSums {
  using C = typename Mma::Tiles;
  static constexpr int kRows = 2 * kGroupPositions / Mma::kBands / (kPools ? 4 : 1);  // of a band
  static constexpr int kOwnRows = divide_up(kRows * Mma::kBands, kThreads);

  static INLINE int* pixels() { return on_chip<int>(0); }

  static INLINE float* at(int position, int column) {
    return on_chip<float>(2 * kGroupPositions * sizeof(int)) + position * kHaloSumStride + column;
  }

  static INLINE int own_pixel(int rows, int first_group, int n) {
    const uint32 own = n * kThreads + threadIdx.x;
    const uint32 row = own % kRows;
    const uint32 first = kPools ? C::template window_corner<Mma::kRunsApart>(row) : row;
    const uint32 index = Mma::position(own / kRows % Mma::kBands, first);
    const int group = first_group + index / kGroupPositions;
    return kPools ? C::pooled_pixel(rows, group, index % kGroupPositions)
                  : C::pixel(rows, group, index % kGroupPositions);
  }

  static INLINE Vec4<Real> largest(int window, int column, Vec4<int>& taps) {
    const float* corner = at(C::template window_corner<Mma::kRunsApart>(window), column);
    Vec4<Real> best = load_vec4(corner);
    taps = {};
#pragma unroll
    for (int tap = 1; tap < 4; ++tap) {
      const int positions = tap / 2 * 8 * Mma::kRunsApart + tap % 2 * C::kSideBySide;
      const Vec4<Real> sums = load_vec4(corner + positions * kHaloSumStride);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool wins = beats(sums[i], best[i]);
        best[i] = wins ? sums[i] : best[i];
        taps[i] = wins ? tap : taps[i];
      }
    }
    return best;
  }
};

// A block computes 64 channels of two groups, one with each half of its threads.
//
// Each slot of the depth has one halo, and the weights of its `kSteps` stream through a ring. While
// a block waits for a halo or runs its epilogue, a second one has the multiprocessor. If there is
// none, the block has two `kHalos`, and copies the next while it multiplies.
//
// If it `kPools`, the epilogue gets the largest of each 2x2 pixels, and `choices`, unless it is
// nullptr, which one that was. prefetch(row, column) asks for 64 columns of the epilogue's inputs.
template <class Mma, int kStages, int kHalos, int kSharedBytes, bool kPools, int kOutputs,
          int kChannels, class Place, class Image, class Weight, class Choices, class Prefetch,
          class Epilogue>
INLINE void convolve_halos(Place place, int rows, Image image, Weight weight, Choices choices,
                           Prefetch prefetch, Epilogue epilogue) {
  using C = typename Mma::Tiles;
  constexpr int kChunks = divide_up(Image::kStride, Mma::kSlotChannels);
  constexpr int kAhead = kStages - Mma::kStagesInUse;
  static_assert(2 * kHalos * Mma::kHaloBytes + kStages * Mma::kStageBytes <= kSharedBytes);
  const int first_group = 2 * place.part;
  if (first_group >= C::groups(rows)) {
    return;
  }
  Mma mma;
  const int side = threadIdx.x / (kThreads / 2);
  const auto halo = [&](uint32 chunk) -> int {
    return (chunk % kHalos * 2 + side) * Mma::kHaloBytes;
  };
  const auto start_halo = [&](int chunk) {
    Mma::start_halo(halo(chunk), image, rows, first_group + side, chunk * Mma::kSlotChannels);
  };
  const auto ring = [](uint32 step) -> int {
    return 2 * kHalos * Mma::kHaloBytes + step % kStages * Mma::kStageBytes;
  };
  const auto start_weights = [&](int chunk, uint32 within) {
    const int its_chunk = chunk + within / Mma::kSteps;
    if (its_chunk < kChunks) {
      mma.template start_weights<kOutputs, kChannels>(ring(chunk * Mma::kSteps + within), weight,
                                                      within % Mma::kSteps, place.first_column,
                                                      its_chunk * Mma::kSlotChannels);
    }
    close_copy_group();
  };
  const auto finish_multiplying = [&] {
    mma.finish();
    __syncthreads();
  };

#pragma unroll
  for (int step = 0; step < kAhead; ++step) {
    start_weights(0, step);
  }
  using Sums = HaloSums<Mma, kPools>;
  int own_pixels[Sums::kOwnRows];
#pragma unroll
  for (int n = 0; n < Sums::kOwnRows; ++n) {
    if (own_pixels[n] = Sums::own_pixel(rows, first_group, n); own_pixels[n] >= 0) {
      prefetch(own_pixels[n], place.first_column);
    }
  }
#pragma unroll 1
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    if (kHalos == 1 || chunk == 0) {
      start_halo(chunk);
      close_copy_group();
      wait_for_copies<0>();
    } else {
      static_assert(kHalos == 1 || kAhead < Mma::kSteps);
      wait_for_copies<kAhead - 1>();
    }
    Mma::prepare_halo(halo(chunk));
#pragma unroll(Mma::kUnrolledSteps)
    for (uint32 within = 0; within < Mma::kSteps; ++within) {
      const int step = chunk * Mma::kSteps + within;
      wait_for_copies<kAhead - 1>();
      mma.receive(ring(step));
      // This step's weights have arrived for all, and all have done with the stage to fill next.
      __syncthreads();
      mma.multiply(ring(step), halo(chunk), within, [&] {
        if (kHalos == 2 && within == 1 && chunk + 1 < kChunks) {
          start_halo(chunk + 1);
        }
        start_weights(chunk, within + kAhead);
      });
    }
    if constexpr (kHalos == 1) {
      finish_multiplying();
    }
  }
  if constexpr (kHalos == 2) {
    finish_multiplying();
  }

#pragma unroll
  for (int n = 0; n < Sums::kOwnRows; ++n) {
    Sums::pixels()[n * kThreads + threadIdx.x] = own_pixels[n];
  }
#pragma unroll 1
  for (int band = 0; band < Mma::kBands; ++band) {
    if (band > 0) {
      __syncthreads();
    }
    mma.store(Sums::at);
    __syncthreads();
    const int column = Place::Grid::across() * 4;
    const auto pixel_of = [&](int row) { return Sums::pixels()[band * Sums::kRows + row]; };
    const auto total = [&](int row) {
      if constexpr (kPools) {
        Vec4<int> taps;
        const Vec4<Real> largest = Sums::largest(row, column, taps);
        store_choices(choices, pixel_of(row), place.column(), taps);
        return largest;
      } else {
        return load_vec4(Sums::at(row, column));
      }
    };
    finish_rows<Sums::kRows>(place, total, pixel_of, epilogue);
  }
}
