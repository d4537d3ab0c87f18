// A first layer in half precision, on an image of three or four channels.
//
// Two neighbouring pixels are the 16 bytes that `load_matrices` takes as a row. So a block copies
// some rows of an image to shared memory as such pairs, and the MMAs read their windows in place.
// A kernel of odd width gets one more tap, whose weights are zero.
#pragma once

#include "row_loop.cuh"
#include "window.cuh"

constexpr int kPairBytes = 16;

// Which of `load_matrices`' four this lane names a row of.
INLINE int lane_matrix() {
  return threadIdx.x % kWarp / 8;
}

// The `index`th band of `kRows` of the result's rows, and the source's rows under it.
template <class W, int kRows>
class PairedBand {
  using Y = typename W::Y;
  using X = typename W::X;
  static constexpr int kSpacing = X::kStride % 2 == 0 ? 2 : 1;  // between the pairs' first pixels
  static constexpr int kDown = (kRows - 1) * Y::kStride + Y::kSpan;

 public:
  static constexpr int kPairsAcross = divide_up(X::kKernel, 2);
  static constexpr int kPairs = Y::kKernel * kPairsAcross;  // of a window
  static constexpr int kAcross =
      ((X::kPositions - 1) * X::kStride + 2 * (kPairsAcross - 1)) / kSpacing + 1;
  static constexpr int kBandsAnImage = divide_up(Y::kPositions, kRows);
  static constexpr int kPixels = kRows * X::kPositions;
  static constexpr int kBytes = kDown * kAcross * kPairBytes;

  INLINE explicit PairedBand(uint32 index)
      : image_(index / kBandsAnImage), top_(index % kBandsAnImage * kRows) {}

  INLINE int first_pixel() const { return image_ * W::kPositions + top_ * X::kPositions; }
  INLINE int count() const { return min(kRows, Y::kPositions - top_) * X::kPositions; }

  template <class Image>
  INLINE void start_copies(Image image, char* destination) const {
#pragma unroll 4
    for (uint32 index = threadIdx.x; index < 2 * kDown * kAcross; index += kThreads) {
      const uint32 y = Y::origin(top_) + index / (2 * kAcross);
      const uint32 x = X::origin(0) + index / 2 % kAcross * kSpacing + index % 2;
      const bool is_inside = y < Y::kSources && x < X::kSources;
      start_copy<8, true>(destination + 8 * index,
                          image.at(is_inside ? W::source_pixel(image_, y, x) : 0, 0), is_inside);
    }
  }

  // In bytes, as is the next. Any pixel past the band's end gets the last one's.
  INLINE int window(int index) const {
    const uint32 pixel = min(index, count() - 1);
    return (pixel / X::kPositions * (Y::kStride * kAcross) +
            pixel % X::kPositions * (X::kStride / kSpacing)) *
           kPairBytes;
  }

  // Within a window. Any pair past the last gets that one's.
  static constexpr int offset(uint32 pair) {
    pair = pair < kPairs ? pair : kPairs - 1;
    return (Y::shift(pair / kPairsAcross) * kAcross + pair % kPairsAcross * (2 / kSpacing)) *
           kPairBytes;
  }

  // The tap of a pair's first or second pixel, or -1.
  static INLINE int tap(uint32 pair, int second) {
    const int across = pair % kPairsAcross * 2 + second;
    return pair < kPairs && across < X::kKernel ? pair / kPairsAcross * X::kKernel + across : -1;
  }

 private:
  int image_;
  int top_;
};

// A warp takes 32 pixels at a time through the epilogue, so it waits for no other.
template <class W, int kRows, int kOutputs, int kChannels, class Place, class Image, class Weight,
          class Epilogue>
INLINE void convolve_stem(Place place, int rows, Image image, Weight weight, Epilogue epilogue) {
  using Band = PairedBand<W, kRows>;
  constexpr int kAcross = Place::Grid::kAcross;
  constexpr int kColumns = 4 * kAcross;
  constexpr int kSteps = divide_up(Band::kPairs, 2);
  constexpr int kFilterBytes = (2 * kSteps + 1) * kPairBytes;  // odd, to spread over the banks
  constexpr int kTotalsStride = kColumns + 8;
  if (place.part >= rows * Band::kBandsAnImage) {
    return;
  }
  const Band band(place.part);
  char* const filters = on_chip<char>(Band::kBytes);
  Real* const totals =
      on_chip<Real>(Band::kBytes + kColumns * kFilterBytes) + own_warp() * 16 * kTotalsStride;
  band.start_copies(image, on_chip<char>(0));
#pragma unroll 2
  for (uint32 index = threadIdx.x; index < kColumns * 4 * kSteps; index += kThreads) {
    const int column = index / (4 * kSteps);
    const int half = index % (4 * kSteps);
    const int tap = Band::tap(half / 2, half % 2);
    const bool is_inside = tap >= 0 && place.first_column + column < kOutputs;
    start_copy<8, true>(filters + column * kFilterBytes + 8 * half,
                        is_inside ? weight.at(place.first_column + column, 4 * tap) : weight.data,
                        is_inside);
  }
  close_copy_group();
  const auto begin = epilogue(place.has_column() ? place.column() : 0);
  const char* const own_filter = filters +
                                 (threadIdx.x % 8 + lane_matrix() / 2 * 8) * kFilterBytes +
                                 lane_matrix() % 2 * kPairBytes;
  wait_for_copies<0>();
  __syncthreads();

#pragma unroll 1
  for (int first = 32 * own_warp(); first < band.count(); first += 32 * kWarps) {
    const char* const windows[2] = {on_chip<char>(band.window(first + threadIdx.x % 16)),
                                    on_chip<char>(band.window(first + 16 + threadIdx.x % 16))};
    Real sums[2][kColumns / 8][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int offset = Band::offset(2 * step) +
                         lane_matrix() / 2 * (Band::offset(2 * step + 1) - Band::offset(2 * step));
      uint32 left[2][4];
      load_matrices(left[0], windows[0] + offset);
      load_matrices(left[1], windows[1] + offset);
#pragma unroll
      for (int n = 0; n < kColumns / 8; n += 2) {
        uint32 right[4];
        load_matrices(right, own_filter + 8 * n * kFilterBytes + 2 * step * kPairBytes);
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          multiply_half(sums[m][n], left[m], right[0], right[1]);
          multiply_half(sums[m][n + 1], left[m], right[2], right[3]);
        }
      }
    }
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      __syncwarp();
#pragma unroll
      for (int index = 0; index < kColumns / 4; ++index) {
        const Real* pair = &sums[m][index / 2][index % 2 * 2];
        store_pair(totals + (lane_row() + index % 2 * 8) * kTotalsStride + index / 2 * 8 +
                       2 * lane_column(),
                   pair[0], pair[1]);
      }
      __syncwarp();
      constexpr int kDown = kWarp / kAcross;
#pragma unroll 1
      for (int top = 0; top < 16; top += 4 * kDown) {
        together<4>([&](int n) {
          const int own = top + n * kDown + threadIdx.x % kWarp / kAcross;
          const int index = first + 16 * m + own;
          const auto finish = begin(band.first_pixel() + min(index, band.count() - 1));
          const Vec4<Real> total =
              load_vec4(totals + own * kTotalsStride + 4 * Place::Grid::across());
          return [=] {
            if (index < band.count() && place.has_column()) {
              finish(total);
            }
          };
        });
      }
    }
  }
}

// A warp sums 32 outputs by a `kGroups`th of a window's pairs, over its block's share of the bands.
// Warps that are left over divide the pixels, as planes, and each plane has a copy of its own.
template <class W, int kRows, int kGroups, class Image, class Grad>
INLINE void stem_weight_gradient(Block block, int rows, Image image, Grad grad, Real* copies) {
  using Band = PairedBand<W, kRows>;
  constexpr int kN = divide_up(Band::kPairs, kGroups);
  constexpr int kWarpsInPlane = Grad::kStride / 32 * kGroups;
  constexpr int kPlanes = kWarps / kWarpsInPlane;
  constexpr int kPixels = divide_up(Band::kPixels, 16) * 16;
  constexpr int kPieces = Grad::kStride / 8;  // of a pixel's gradient
  constexpr int kGradBytes = (kPieces + 1) * 16;
  constexpr int kStageBytes = Band::kBytes + kPixels * kGradBytes;
  const int bands = rows * Band::kBandsAnImage;
  const auto start_stage = [&](int index, int stage) {
    if (index < bands) {
      const Band band(index);
      char* const destination = on_chip<char>(stage * kStageBytes);
      band.start_copies(image, destination);
#pragma unroll 4
      for (uint32 piece = threadIdx.x; piece < kPixels * kPieces; piece += kThreads) {
        const int pixel = piece / kPieces;
        const bool is_inside = pixel < band.count();
        start_copy(destination + Band::kBytes + pixel * kGradBytes + piece % kPieces * 16,
                   grad.at(band.first_pixel() + (is_inside ? pixel : 0), piece % kPieces * 8),
                   is_inside);
      }
    }
    close_copy_group();
  };
  const int plane = own_warp() / kWarpsInPlane;
  const int first_output = own_warp() % kWarpsInPlane / kGroups * 32;
  const int first_pair = own_warp() % kGroups * kN;
  const int own_grad = Band::kBytes + (threadIdx.x % 8 + lane_matrix() / 2 * 8) * kGradBytes +
                       (first_output + lane_matrix() % 2 * 8) * sizeof(Half);
  int offsets[divide_up(kN, 2)];
#pragma unroll
  for (int n = 0; n < kN; n += 2) {
    offsets[n / 2] = Band::offset(first_pair + n + lane_matrix() / 2);
  }

  Real sums[2][kN][4] = {};
  start_stage(block.index, 0);
#pragma unroll 1
  for (int index = block.index, stage = 0; index < bands; index += block.count, stage ^= 1) {
    wait_for_copies<0>();
    __syncthreads();
    start_stage(index + block.count, stage ^ 1);
    const Band band(index);
    const char* const staged = on_chip<char>(stage * kStageBytes);
#pragma unroll 2
    for (int first = 16 * plane; first < band.count(); first += 16 * kPlanes) {
      const char* const window = staged + band.window(first + threadIdx.x % 16);
      uint32 left[2][4];
      load_matrices_transposed(left[0], staged + own_grad + first * kGradBytes);
      load_matrices_transposed(left[1], staged + own_grad + first * kGradBytes + 32);
#pragma unroll
      for (int n = 0; n < kN; n += 2) {
        uint32 right[4];
        load_matrices_transposed(right, window + offsets[n / 2]);
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          multiply_half(sums[m][n], left[m], right[0], right[1]);
          if (n + 1 < kN) {
            multiply_half(sums[m][n + 1], left[m], right[2], right[3]);
          }
        }
      }
    }
  }

  using Copy = Rows<Real, 4 * W::kTaps>;
  const Copy copy{copies + int64{block.index * kPlanes + plane} * Grad::kWidth * Copy::kStride};
#pragma unroll
  for (int n = 0; n < kN; ++n) {
    const int tap = Band::tap(first_pair + n, lane_column() / 2);
    // After an odd number of taps, the extra one stands where the row has its padding.
    const bool pads = W::kTaps % 2 == 1 && tap < 0 && first_pair + n == Band::kPairs - 1;
#pragma unroll
    for (int half = 0; half < 4; ++half) {
      const int output = first_output + 8 * half + lane_row();
      const Real* pair = &sums[half / 2][n][half % 2 * 2];
      if (output < Grad::kWidth && (tap >= 0 || pads)) {
        store_pair(copy.at(output, 4 * (pads ? W::kTaps : tap) + lane_column() % 2 * 2),
                   pads ? 0 : pair[0], pads ? 0 : pair[1]);
      }
    }
  }
}
