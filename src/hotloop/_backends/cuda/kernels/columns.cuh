// im2col and col2im. Both work with blocks and grids of any size, and overwrite their results.
//
// Images are [images][y][x][pieces]. With channels last, a piece is one channel or 16 bytes of
// them, and the columns are [images][windows][taps][pieces]. Otherwise an image is one plane, with
// one piece, and the columns are [planes][taps][windows].
//
// A thread keeps one piece of a window or of a pixel and visits its taps, so that it divides only
// once for all of them, and a sum has a fixed order.
#pragma once

#include "row_loop.cuh"

// The window is known when the kernel is compiled, and the image is not.
template <int kKernel_, int kStride_, int kDilation_>
struct Slide {
  static constexpr int kKernel = kKernel_;
  static constexpr int kStride = kStride_;
  static constexpr int kDilation = kDilation_;

  uint32 size;
  uint32 outputs;
  int padding;

  INLINE Slide(int64 size, int64 outputs, int64 padding)
      : size(size), outputs(outputs), padding(padding) {}

  // Both are large if the tap is outside.
  INLINE uint32 pixel(int output, int tap) const {
    return output * kStride - padding + tap * kDilation;
  }

  INLINE uint32 output(int pixel, int tap) const {
    const int shifted = pixel + padding - tap * kDilation;
    return shifted >= 0 && uint32(shifted) % kStride == 0 ? uint32(shifted) / kStride : outputs;
  }
};

// Calls begin(tap, down, across) for several taps, and then what they returned, in order.
template <class Y, class X, class Begin>
INLINE void for_each_tap_together(Begin begin) {
  constexpr int kTaps = Y::kKernel * X::kKernel;
  constexpr int kRun = divide_up(kTaps, divide_up(kTaps, 9));
#pragma unroll 1
  for (int first = 0; first < kTaps; first += kRun) {
    together<kRun>([&](int n) {
      const uint32 tap = min(first + n, kTaps - 1);
      return [=, finish = begin(tap, tap / X::kKernel, tap % X::kKernel)] {
        if (kTaps % kRun == 0 || first + n < kTaps) {
          finish();
        }
      };
    });
  }
}

// The memory loses time whenever it switches from writing to reading. So of each 2^`item_bits`
// items, the first ask for all the cache lines that those will read.
struct Bursts {
  int64 item_bits;
  int64 lines_each;
  int64 lines;

  INLINE void prefetch(const Real* source, uint32 item) const {
    const uint32 within = item & ((1u << item_bits) - 1);
    const int64 line = (item >> item_bits) * lines_each + within;
    if (within < lines_each && line < lines) {
      prefetch_to_l2(source + line * (128 / sizeof(Real)));
    }
  }
};

// Calls visit(item, image, y, x, piece) for each of `items`, which are fewer than 2^31.
template <bool kChannelsLast, class Visit>
INLINE void for_each_piece(int64 items, uint32 height, uint32 width, uint32 pieces, Visit visit) {
  const int64 threads = int64{gridDim.x} * blockDim.x;
#pragma unroll 1
  for (int64 item = int64{blockIdx.x} * blockDim.x + threadIdx.x; item < items; item += threads) {
    const uint32 place = kChannelsLast ? uint32(item) / pieces : item;
    const uint32 row = place / width;
    visit(item, row / height, row % height, place % width,
          kChannelsLast ? uint32(item) % pieces : 0);
  }
}

template <bool kChannelsLast, class Y, class X>
INLINE int64 column_index(Y y, X x, uint32 pieces, uint32 image, uint32 window, uint32 tap) {
  constexpr int64 kTaps = Y::kKernel * X::kKernel;
  const uint32 windows = y.outputs * x.outputs;
  return kChannelsLast ? ((int64{image} * windows + window) * kTaps + tap) * pieces
                       : (image * kTaps + tap) * windows + window;
}

template <bool kChannelsLast, int kCount, class Y, class X>
INLINE void image_to_columns(const Real* images, Real* columns, int64 items, uint32 pieces, Y y,
                             X x, Bursts bursts) {
  using P = Piece<kCount>;
  const auto cut = [&](uint32 item, uint32 image, uint32 top, uint32 left, uint32 piece) {
    bursts.prefetch(images, item);
    const uint32 depth = kChannelsLast ? pieces : 1;
    const P* source = reinterpret_cast<const P*>(images) + int64{image} * (y.size * x.size * depth);
    for_each_tap_together<Y, X>([&](int tap, int down, int across) {
      const uint32 row = y.pixel(top, down);
      const uint32 column = x.pixel(left, across);
      const bool is_inside = row < y.size && column < x.size;
      const P value = is_inside ? source[(row * x.size + column) * depth + piece] : P{};
      const int64 index =
          column_index<kChannelsLast>(y, x, pieces, image, top * x.outputs + left, tap);
      return [=] { store_streaming(reinterpret_cast<P*>(columns) + index + piece, value); };
    });
  };
  for_each_piece<kChannelsLast>(items, y.outputs, x.outputs, pieces, cut);
}

template <bool kChannelsLast, int kCount, class Y, class X, bool kAverages>
INLINE void columns_to_image(const Real* columns, Real* images, int64 items, uint32 pieces, Y y,
                             X x) {
  using P = Piece<kCount>;
  const auto join = [&](uint32, uint32 image, uint32 row, uint32 column, uint32 piece) {
    Accumulator<Y::kKernel * X::kKernel> sums[kCount] = {};
    P last{};
    bool differs[kCount] = {};
    int count = 0;
    for_each_tap_together<Y, X>([&](int tap, int down, int across) {
      const uint32 top = y.output(row, down);
      const uint32 left = x.output(column, across);
      const bool covers = top < y.outputs && left < x.outputs;
      const int64 index =
          column_index<kChannelsLast>(y, x, pieces, image, top * x.outputs + left, tap);
      const P term = covers ? reinterpret_cast<const P*>(columns)[index + piece] : P{};
      return [&, covers, term] {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          sums[i] += term.values[i];
          differs[i] |= covers & (count > 0) & (term.values[i] != last.values[i]);
          last.values[i] = covers ? term.values[i] : last.values[i];
        }
        count += covers;
      };
    });
    P total;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      total.values[i] = !kAverages ? sums[i] : differs[i] ? sums[i] / count : last.values[i];
    }
    const uint32 pixel = (image * y.size + row) * x.size + column;
    reinterpret_cast<P*>(images)[kChannelsLast ? pixel * pieces + piece : pixel] = total;
  };
  for_each_piece<kChannelsLast>(items, y.size, x.size, pieces, join);
}
