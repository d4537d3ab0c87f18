// Direct convolution, for layers with few channels. Implicit GEMM would copy each pixel once for
// every tap, a few bytes at a time. Here a block copies the rows that a run of one image's pixels
// needs to shared memory once, and the tf32 MMAs' operands are read from there by offsets.
//
// Half precision is exact in tf32, so it takes the same way.
#pragma once

#include "row_loop.cuh"
#include "window.cuh"

// `kCount` vec4s on their way to shared memory, with all their loads in flight together.
template <int kCount>
class FetchedVec4s {
 public:
  template <class Load>
  INLINE explicit FetchedVec4s(Load load) {
    for_own([&](int n, uint32 index) { vec4s_[n] = load(index); });
  }

  // store(index, vec4), with the values rounded to tf32.
  template <class Store>
  INLINE void put(Store store) const {
    for_own([&](int n, uint32 index) {
      store(index, make_vec4([&](int i) {
              return __uint_as_float(round_to_tf32(__float_as_uint(vec4s_[n][i])));
            }));
    });
  }

 private:
  template <class Visit>
  static INLINE void for_own(Visit visit) {
#pragma unroll
    for (int n = 0; n < divide_up(kCount, kThreads); ++n) {
      if (const uint32 index = n * kThreads + threadIdx.x; index < kCount) {
        visit(n, index);
      }
    }
  }

  Vec4<Real> vec4s_[divide_up(kCount, kThreads)] = {};
};

// Strides that spread a fragment over all the banks, where a lane's row or its column picks the
// row.
constexpr int stride_for_lane_rows(int width) {
  return width % 8 == 0 ? width + 4 : width;
}

constexpr int stride_for_lane_columns(int width) {
  return width % 16 == 0 ? width + 8 : width;
}

// `kRows` rows of a `Rows` in shared memory.
template <int kRows, int kColumns, int kStride>
struct ChipRows {
  static constexpr int kSize = kRows * kStride;

  Real* values;

  // Rows from `count` on are zeros.
  template <class Matrix>
  static INLINE auto fetch(Matrix matrix, int first, int count) {
    return FetchedVec4s<kRows * kColumns / 4>([&](uint32 index) {
      const int row = index / (kColumns / 4);
      return row < count ? matrix.load(first + row, index % (kColumns / 4) * 4) : Vec4<Real>{};
    });
  }

  template <class Fetched>
  INLINE void put(const Fetched& fetched) const {
    fetched.put([&](uint32 index, const Vec4<Real>& vec4) {
      store_vec4(at(index / (kColumns / 4), index % (kColumns / 4) * 4), vec4);
    });
  }

  INLINE Real* at(int row, int column) const { return values + row * kStride + column; }
  INLINE uint32 word(int row, int column) const { return __float_as_uint(*at(row, column)); }
};

// The `index`th run of `kPixels` of the result's pixels, and its source's rows with their padding.
template <class W, int kChannels, int kPixels, int kPixelStride>
class PixelRun {
  using Y = typename W::Y;
  using X = typename W::X;
  static constexpr int kMostResultRows = (kPixels + X::kPositions - 2) / X::kPositions + 1;
  static constexpr int kResultRows =
      kMostResultRows < Y::kPositions ? kMostResultRows : Y::kPositions;
  static constexpr int kDown = (kResultRows - 1) * Y::kStride + Y::kSpan;
  static constexpr int kAcross = (X::kPositions - 1) * X::kStride + X::kSpan;
  static constexpr int kVec4S = divide_up(kChannels, 4);

 public:
  static constexpr int kRunsAnImage = divide_up(W::kPositions, kPixels);
  static constexpr int kSize = divide_up(kDown * kAcross * kPixelStride, 4) * 4;

  INLINE explicit PixelRun(uint32 index)
      : image_(index / kRunsAnImage), first_(index % kRunsAnImage * kPixels) {}

  INLINE int first_pixel() const { return image_ * W::kPositions + first_; }
  INLINE int count() const { return min(kPixels, W::kPositions - int(first_)); }

  template <class Image>
  INLINE auto fetch(Image image) const {
    const int top = Y::origin(first_ / X::kPositions) + least_shift<Y>();
    return FetchedVec4s<kDown * kAcross * kVec4S>([&](uint32 index) {
      const uint32 y = top + index / (kVec4S * kAcross);
      const uint32 x = X::origin(0) + least_shift<X>() + index / kVec4S % kAcross;
      const bool is_inside = y < Y::kSources && x < X::kSources;
      return is_inside ? image.load(W::source_pixel(image_, y, x), index % kVec4S * 4)
                       : Vec4<Real>{};
    });
  }

  template <class Fetched>
  static INLINE void put(const Fetched& fetched) {
    fetched.put([&](uint32 index, const Vec4<Real>& vec4) {
      Real* destination = on_chip<Real>(0) + index / kVec4S * kPixelStride + index % kVec4S * 4;
      if constexpr (kChannels == 2) {
        store_pair(destination, vec4[0], vec4[1]);
      } else {
        store_vec4(destination, vec4);
      }
    });
  }

  // Of the run's `index`th pixel. Any past its end get the last one's.
  INLINE const uint32* window(int index) const {
    const uint32 pixel = first_ + min(index, count() - 1);
    const int down = (pixel / X::kPositions - first_ / X::kPositions) * Y::kStride;
    const int across = pixel % X::kPositions * X::kStride;
    return on_chip<uint32>(0) + (down * kAcross + across) * kPixelStride;
  }

  // Of a [tap][channel] within a window. Any past the last tap get that one's.
  static constexpr int offset(uint32 column) {
    const int tap = column / kChannels < W::kTaps ? column / kChannels : W::kTaps - 1;
    const int down = Y::shift(tap / X::kKernel) - least_shift<Y>();
    const int across = X::shift(tap % X::kKernel) - least_shift<X>();
    return (down * kAcross + across) * kPixelStride + column % kChannels;
  }

  // offset(first + lane_column()), for a constant multiple of 4.
  static INLINE int own_offset(int first) {
    if constexpr (kChannels == 2) {
      return (lane_column() < 2 ? offset(first) : offset(first + 2)) + lane_column() % 2;
    }
    return offset(first) + lane_column();
  }

 private:
  template <class A>
  static constexpr int least_shift() {
    return A::shift(1) < 0 ? A::shift(A::kKernel - 1) : 0;
  }

  int image_;
  uint32 first_;
};

// Forward; or else the input gradient, at stride 1. A warp takes `kTiles` times 16 pixels.
template <class W, int kTiles, bool kForward, int kOutputs, int kChannels, class Place, class Image,
          class Weight, class Epilogue>
INLINE void convolve_directly(Place place, int rows, Image image, Weight weight,
                              Epilogue epilogue) {
  constexpr int kPaddedOutputs = Rows<Real, kOutputs>::kStride;
  constexpr int kSourceChannels = kForward ? kChannels : kPaddedOutputs;
  constexpr int kColumns = kForward ? kPaddedOutputs : kChannels;
  constexpr int kPixels = kWarps * kTiles * 16;
  using Run = PixelRun<W, kSourceChannels, kPixels, stride_for_lane_rows(kSourceChannels)>;
  using ChipWeight = ChipRows<kPaddedOutputs, Weight::kStride,
                              kForward ? stride_for_lane_rows(Weight::kStride)
                                       : stride_for_lane_columns(Weight::kStride)>;
  if (place.part >= rows * Run::kRunsAnImage) {
    return;
  }
  const Run run(place.part);
  const ChipWeight chip_weight{on_chip<Real>(0) + Run::kSize};
  const auto fetched_image = run.fetch(image);
  chip_weight.put(ChipWeight::fetch(weight, 0, kOutputs));
  run.put(fetched_image);
  __syncthreads();

  const auto own_pixel = [](int half) { return own_warp() * kTiles * 16 + 8 * half + lane_row(); };
  const auto weight_word = [&](int first, int n) {
    const int column = 8 * n + lane_row();
    return kForward ? chip_weight.word(column, first + lane_column())
                    : chip_weight.word(first % kSourceChannels + lane_column(),
                                       first / kSourceChannels * kChannels + column);
  };
  Real sums[kTiles][kColumns / 8][4] = {};
  if (own_warp() * kTiles * 16 < run.count()) {
    const uint32* windows[2 * kTiles];
#pragma unroll
    for (int half = 0; half < 2 * kTiles; ++half) {
      windows[half] = run.window(own_pixel(half));
    }
#pragma unroll
    for (int first = 0; first < W::kTaps * kSourceChannels; first += 8) {
      const int near = Run::own_offset(first);
      const int far = Run::own_offset(first + 4);
#pragma unroll
      for (int m = 0; m < kTiles; ++m) {
        const uint32 left[4] = {windows[2 * m][near], windows[2 * m + 1][near], windows[2 * m][far],
                                windows[2 * m + 1][far]};
#pragma unroll
        for (int n = 0; n < kColumns / 8; ++n) {
          multiply_tf32(sums[m][n], left, weight_word(first, n), weight_word(first + 4, n));
        }
      }
    }
  }
  __syncthreads();

  const ChipRows<kPixels, kColumns, stride_for_lane_columns(kColumns)> totals{on_chip<Real>(0)};
#pragma unroll
  for (int index = 0; index < 2 * kTiles * (kColumns / 8); ++index) {
    const int half = index % (2 * kTiles);
    const int n = index / (2 * kTiles);
    const Real* pair = &sums[half / 2][n][half % 2 * 2];
    store_pair(totals.at(own_pixel(half), 8 * n + 2 * lane_column()), pair[0], pair[1]);
  }
  __syncthreads();
  finish_rows<kPixels, 4>(
      place, [&](int index) { return load_vec4(totals.at(index, place.column())); },
      [&](int index) { return index < run.count() ? run.first_pixel() + index : -1; }, epilogue);
}

// Each block sums its share of the runs into its own copy. `kGroups` of its warps divide a window's
// values among them, and the rest of them the pixels, as planes.
template <class W, int kPixels, int kGroups, int kChannels, class Image, class Grad>
INLINE void direct_weight_gradient(Block block, int rows, Image image, Grad grad, Real* copies) {
  constexpr int kValues = W::kTaps * kChannels;
  constexpr int kTiles = divide_up(kValues, 16 * kGroups);
  constexpr int kPlanes = kWarps / kGroups;
  constexpr int kN = Grad::kStride / 8;
  using Run = PixelRun<W, kChannels, kPixels, stride_for_lane_columns(kChannels)>;
  using ChipGrad = ChipRows<kPixels, Grad::kStride, stride_for_lane_columns(Grad::kStride)>;
  const ChipGrad chip_grad{on_chip<Real>(0) + Run::kSize};
  const int plane = own_warp() / kGroups;
  const auto own_value = [](int half) {
    return own_warp() % kGroups * kTiles * 16 + 8 * half + lane_row();
  };
  int offsets[2 * kTiles];
#pragma unroll
  for (int half = 0; half < 2 * kTiles; ++half) {
    offsets[half] = Run::offset(own_value(half));
  }

  Real sums[kTiles][kN][4] = {};
#pragma unroll 1
  for (int index = block.index; index < rows * Run::kRunsAnImage; index += block.count) {
    const Run run(index);
    const auto fetched_image = run.fetch(image);
    chip_grad.put(ChipGrad::fetch(grad, run.first_pixel(), run.count()));
    run.put(fetched_image);
    __syncthreads();
#pragma unroll 2
    for (int first = 8 * plane; first < run.count(); first += 8 * kPlanes) {
      const int pixel = first + lane_column();
      const uint32* near = run.window(pixel);
      const uint32* far = run.window(pixel + 4);
#pragma unroll
      for (int m = 0; m < kTiles; ++m) {
        const uint32 left[4] = {near[offsets[2 * m]], near[offsets[2 * m + 1]], far[offsets[2 * m]],
                                far[offsets[2 * m + 1]]};
#pragma unroll
        for (int n = 0; n < kN; ++n) {
          multiply_tf32(sums[m][n], left, chip_grad.word(pixel, 8 * n + lane_row()),
                        chip_grad.word(pixel + 4, 8 * n + lane_row()));
        }
      }
    }
    __syncthreads();
  }

  constexpr int kColumns = 16 * kTiles * kGroups;
  const ChipRows<kPlanes * Grad::kStride, kColumns, kColumns + 4> totals{on_chip<Real>(0)};
#pragma unroll
  for (int index = 0; index < 4 * kTiles * kN; ++index) {
    const int m = index / (4 * kN);
    const int n = index / 4 % kN;
    const int output = 8 * n + 2 * lane_column() + index % 2;
    *totals.at(plane * Grad::kStride + output, own_value(2 * m + index / 2 % 2)) =
        sums[m][n][index % 4];
  }
  __syncthreads();
  using Copy = Rows<Real, kValues>;
  const Copy copy{copies + int64{block.index} * Grad::kWidth * Copy::kStride};
#pragma unroll 2
  for (uint32 index = threadIdx.x; index < Grad::kWidth * Copy::kVec4S; index += kThreads) {
    const int output = index / Copy::kVec4S;
    const int column = index % Copy::kVec4S * 4;
    Sums total;
#pragma unroll
    for (int other = 0; other < kPlanes; ++other) {
      total.add(load_vec4(totals.at(other * Grad::kStride + output, column)));
    }
    copy.store(output, column, total.sums);
  }
}
