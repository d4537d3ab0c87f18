// Convolution with a stride of 1 on Hopper's warpgroups, in bfloat16.
//
// Implicit GEMM copies each pixel once for every tap, which is more than the L2 cache can deliver
// to these units. Here a piece of the image is copied once, with the halo that its windows reach,
// and a tap is only another starting address for the product.
//
// Shared memory holds slots of 64 channels (128 bytes), swizzled by their address.
#pragma once

#include "lines.cuh"
#include "warpgroup.cuh"
#include "window.cuh"

constexpr int kSlotChannels = 64;
constexpr int kSlotBytes = 128;
constexpr int kWarpgroup = 128;
constexpr int kGroupPositions = 128;
constexpr int kStepDepth = 16;  // of one instruction

// Fills `kSlots` slots from a multiple of 1,024 bytes on. Slot s gets the channels from
// `first_channel` of row_of(s), or zeros if that is negative or they are past `end_channel`.
template <int kSlots, int kTeam, class Matrix, class RowOf>
INLINE void start_slots(int offset, Matrix matrix, int first_channel, int end_channel,
                        RowOf row_of) {
  constexpr int kAtOnce = kTeam / 8;
  const int own = threadIdx.x % kTeam / 8;
  const int piece = threadIdx.x % 8;
  const int channel = first_channel + 8 * piece;
  char* destination = on_chip<char>(offset + own * kSlotBytes + 16 * (piece ^ own % 8));
#pragma unroll
  for (int first = 0; first < kSlots; first += kAtOnce) {
    if (first + kAtOnce <= kSlots || first + own < kSlots) {
      const int row = row_of(first + own);
      start_copy(destination + first * kSlotBytes, matrix.at(row, channel),
                 row >= 0 && channel < end_channel);
    }
  }
}

// The result's images are cut into cells of `kDown` by `kAcross` positions, and 128 positions make
// a group. An operand is 16 runs of 8 slots, with the runs evenly spaced. So a group's cells are
// interleaved, pixel by pixel within a run and row by row among the runs, and their halos with
// them.
template <class W, int kDown, int kAcross>
struct Cells {
  using Y = typename W::Y;
  using X = typename W::X;
  static constexpr int kTaps = W::kTaps;
  static constexpr int kSideBySide = 8 / kAcross;
  static constexpr int kStacked = 16 / kDown;
  static constexpr int kCellsDown = divide_up(Y::kPositions, kDown);
  static constexpr int kCellsAcross = divide_up(X::kPositions, kAcross);
  static constexpr int kPitch = (kAcross + X::kSpan - 1) * kSideBySide;
  static constexpr int kSlots = (kDown + Y::kSpan - 1) * kStacked * kPitch;
  static constexpr int kBytes = divide_up(kSlots, 8) * 8 * kSlotBytes;
  static constexpr int kRunBytes = kPitch * kSlotBytes;
  // The shifts of the taps that reach furthest up and left.
  static constexpr int kTop = Y::shift(Y::kKernel - 1) < 0 ? Y::shift(Y::kKernel - 1) : 0;
  static constexpr int kLeft = X::shift(X::kKernel - 1) < 0 ? X::shift(X::kKernel - 1) : 0;

  static INLINE int groups(int rows) {
    return divide_up(rows * kCellsDown * kCellsAcross, kSideBySide * kStacked);
  }

  static INLINE typename W::Position position(int group, uint32 run, uint32 within) {
    const uint32 cell = (group * kStacked + run % kStacked) * kSideBySide + within % kSideBySide;
    return {int(cell / (kCellsDown * kCellsAcross)),
            int(cell / kCellsAcross % kCellsDown * kDown + run / kStacked),
            int(cell % kCellsAcross * kAcross + within / kSideBySide)};
  }

  // The line of one of a group's positions, or -1.
  static INLINE int line(int rows, int group, uint32 index) {
    const auto [row, y, x] = position(group, index / 8, index % 8);
    const bool is_inside = row < rows && y < Y::kPositions && x < X::kPositions;
    return is_inside ? (row * Y::kPositions + y) * X::kPositions + x : -1;
  }

  // Starts to copy what a group's windows cover.
  template <int kTeam, class Image>
  static INLINE void start_halo(int offset, int rows, int group, Image image, int first_channel) {
    start_slots<kSlots, kTeam>(offset, image, first_channel, Image::kStride, [&](uint32 slot) {
      const auto at = position(group, slot / kPitch, slot % kPitch);
      const int y = Y::origin(at.y) + kTop;
      const int x = X::origin(at.x) + kLeft;
      const bool is_inside = at.row < rows && Y::has_source(y) && X::has_source(x);
      return is_inside ? W::source_line(at.row, y, x) : -1;
    });
  }

  static constexpr int tap_bytes(int down, int across) {
    return (Y::shift(down) - kTop) * kStacked * kRunBytes +
           (X::shift(across) - kLeft) * kSideBySide * kSlotBytes;
  }
};

// Forward, or the input gradient. A block finds 64 channels of two groups, one for each warpgroup.
// The weights are the left operand, since the right one is read only once for all four warps.
//
// Each 64 channels of the depth have one halo, and the weights of their taps stream through a ring.
// While a block waits for a halo or runs its epilogue, a second one has the multiprocessor.
template <class C, int kStages, bool kForward, int kOutputs, int kChannels, class Place,
          class Image, class Weight, class Epilogue>
INLINE void convolve_halos(Place place, int rows, Image image, Weight weight, Epilogue epilogue) {
  constexpr int kWeightBytes = kSlotChannels * kSlotBytes;
  constexpr int kChunks = divide_up(Image::kStride, kSlotChannels);
  constexpr int kAhead = kStages - 2;
  const int first_group = 2 * place.part;
  if (first_group >= C::groups(rows)) {
    return;
  }
  const int side = threadIdx.x / kWarpgroup;
  const int halo = side * C::kBytes;
  const auto ring = [](uint32 step) -> int {
    return 2 * C::kBytes + step % kStages * kWeightBytes;
  };
  const auto start_weights = [&](uint32 step) {
    if (step < kChunks * C::kTaps) {
      const int depth = step / C::kTaps * kSlotChannels;
      const int output = kForward ? place.first_column : depth;
      const int channel = kForward ? depth : place.first_column;
      const Weight tap{weight.at(0, step % C::kTaps * kChannels)};
      start_slots<kSlotChannels, kThreads>(ring(step), tap, channel, kChannels, [&](int slot) {
        return output + slot < kOutputs ? output + slot : -1;
      });
    }
    close_copy_group();
  };

  float sums[kGroupPositions / 2] = {};
#pragma unroll
  for (int step = 0; step < kAhead; ++step) {
    start_weights(step);
  }
#pragma unroll 1
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    C::template start_halo<kWarpgroup>(halo, rows, first_group + side, image,
                                       chunk * kSlotChannels);
    close_copy_group();
    wait_for_copies<0>();
#pragma unroll 1
    for (uint32 tap = 0; tap < C::kTaps; ++tap) {
      const int step = chunk * C::kTaps + tap;
      wait_for_copies<kAhead - 1>();
      publish_to_warpgroups();
      // This step's weights have arrived for all, and all have finished the step before last.
      __syncthreads();
      const int shifted = halo + C::tap_bytes(tap / C::X::kKernel, tap % C::X::kKernel);
      const uint64 left = describe_slots(on_chip<char>(ring(step)), 8 * kSlotBytes);
      const uint64 right = describe_slots(on_chip<char>(shifted), C::kRunBytes);
      open_warpgroup_products();
#pragma unroll
      for (int depth = 0; depth < kSlotChannels; depth += kStepDepth) {
        start_shared_product<!kForward, false>(
            sums, moved(left, depth * (kForward ? 2 : kSlotBytes)), moved(right, depth * 2));
      }
      commit_warpgroup_products();
      start_weights(step + kAhead);
      wait_for_warpgroup_products<1>();
    }
    wait_for_warpgroup_products<0>();
    pin(sums);
    __syncthreads();
  }

  constexpr int kSumStride = kSlotChannels + 4;
  float* totals = on_chip<float>(0);
  float* own = totals + (side * kGroupPositions + 2 * lane_column()) * kSumStride +
               own_warp() % 4 * 16 + lane_row();
#pragma unroll
  for (int i = 0; i < kGroupPositions / 2; ++i) {
    own[(i / 4 * 8 + i % 2) * kSumStride + i % 4 / 2 * 8] = sums[i];
  }
  __syncthreads();
  finish_lines<2 * kGroupPositions>(
      place,
      [=](int index) { return load_quad(totals + index * kSumStride + Place::Grid::across() * 4); },
      [&](uint32 index) {
        return C::line(rows, first_group + index / kGroupPositions, index % kGroupPositions);
      },
      epilogue);
}

// For a 3x3 kernel. A block finds 64 outputs by 64 channels of all taps, a row of the kernel in
// each of its three warpgroups, over its part of the groups. Overwrites that part's copy.
template <class C, int kStages, class Image, class Error>
INLINE void halo_weight_gradient(Block block, int rows, Image image, Error error, Real* copies) {
  constexpr int kErrorBytes = kGroupPositions * kSlotBytes;
  constexpr int kAhead = kStages - 2;
  constexpr int kTilesAcross = divide_up(Image::kStride, kSlotChannels);
  constexpr int kTiles = divide_up(Error::kWidth, kSlotChannels) * kTilesAcross;
  const int first_output = block.index % kTiles / kTilesAcross * kSlotChannels;
  const int first_channel = block.index % kTilesAcross * kSlotChannels;
  const int part = block.index / kTiles;
  const int parts = block.count / kTiles;
  const int steps = divide_up(C::groups(rows) - part, parts);
  const auto ring = [](uint32 step) -> int { return step % kStages * (kErrorBytes + C::kBytes); };
  const auto start_loading = [&](int step) {
    if (step < steps) {
      const int group = step * parts + part;
      start_slots<kGroupPositions, kThreads>(ring(step), error, first_output, Error::kStride,
                                             [&](int slot) { return C::line(rows, group, slot); });
      C::template start_halo<kThreads>(ring(step) + kErrorBytes, rows, group, image, first_channel);
    }
    close_copy_group();
  };

  const int down = threadIdx.x / kWarpgroup;
  float sums[3 * kSlotChannels / 2] = {};
#pragma unroll 1
  for (int step = 0; step < kAhead; ++step) {
    start_loading(step);
  }
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<kAhead - 1>();
    publish_to_warpgroups();
    __syncthreads();
    const int shifted = ring(step) + kErrorBytes + C::tap_bytes(down, 0);
    const uint64 left = describe_slots(on_chip<char>(ring(step)), 8 * kSlotBytes);
    const uint64 right = describe_slots(on_chip<char>(shifted), C::kRunBytes, C::tap_bytes(0, 1));
    open_warpgroup_products();
#pragma unroll
    for (int run = 0; run < kGroupPositions / 8; run += kStepDepth / 8) {
      start_shared_product<true, true>(sums, moved(left, run * 8 * kSlotBytes),
                                       moved(right, run * C::kRunBytes));
    }
    commit_warpgroup_products();
    start_loading(step + kAhead);
    wait_for_warpgroup_products<1>();
  }
  wait_for_warpgroup_products<0>();
  pin(sums);

  const Rows<Real, C::kTaps * Image::kStride> copy{copies};
#pragma unroll
  for (int i = 0; i < 3 * kSlotChannels / 2; i += 2) {
    const int output = first_output + own_warp() % 4 * 16 + lane_row() + i % 4 / 2 * 8;
    const int channel = first_channel + i / 4 * 8 % kSlotChannels + 2 * lane_column();
    const int tap = 3 * down + i / 4 * 8 / kSlotChannels;
    if (output < Error::kWidth && channel < Image::kStride) {
      store_pair(copy.at(part * Error::kWidth + output, tap * Image::kStride + channel), sums[i],
                 sums[i + 1]);
    }
  }
}
