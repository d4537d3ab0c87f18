// Convolution as implicit GEMM: the tile primitive, on operands that are gathered as they are
// copied to shared memory. Images are NHWC, and a weight is [outputs][taps][channels].
#pragma once

#include "dense.cuh"
#include "window.cuh"

constexpr int greatest_common_divisor(int a, int b) {
  return b == 0 ? a : greatest_common_divisor(b, a % b);
}

// In a strided layer's input gradient, only some taps reach a pixel, and the same ones reach every
// pixel a whole number of strides away. Those pixels are a phase, and a tile keeps to one, so that
// it multiplies no gaps. Any other walk has a single phase, and all this is constant.
template <class A>
struct AxisPhase {
  static constexpr int kSpacing = A::kSpacing;
  static constexpr int kPhases = kSpacing < A::kPositions ? kSpacing : A::kPositions;
  static constexpr int kPositions = divide_up(A::kPositions, kSpacing);
  static constexpr int kTapStep = kSpacing / greatest_common_divisor(kSpacing, A::kDilation);

  int phase;
  int first_tap = 0;

  INLINE explicit AxisPhase(uint32 index) : phase(index % kPhases) {
    if constexpr (kSpacing > 1) {
      while (first_tap < A::kKernel && (A::origin(phase) + A::shift(first_tap)) % kSpacing != 0) {
        ++first_tap;
      }
    }
  }

  // These count positions and taps within the phase. A tap's source is origin + shift.
  INLINE int taps() const { return divide_up(A::kKernel - first_tap, kTapStep); }
  INLINE int tap(int index) const { return first_tap + index * kTapStep; }
  INLINE int position(int index) const { return phase + index * kSpacing; }
  static constexpr int shift(int tap) { return tap * (A::shift(kTapStep) / kSpacing); }

  INLINE int origin(int index) const {
    return kSpacing > 1 ? index + (A::origin(phase) + A::shift(first_tap)) / kSpacing
                        : A::origin(index);
  }
};

template <class W>
struct Phase {
  using Y = AxisPhase<typename W::Y>;
  using X = AxisPhase<typename W::X>;
  static constexpr int kPhases = Y::kPhases * X::kPhases;
  static constexpr int kPositions = Y::kPositions * X::kPositions;

  struct Tap {
    int y;
    int x;
  };

  Y y;
  X x;

  INLINE explicit Phase(uint32 index) : y(index / X::kPhases), x(index) {}

  INLINE int taps() const { return y.taps() * x.taps(); }

  INLINE Tap tap(uint32 index) const {
    // Dividing by what is no constant would take twenty instructions a slice.
    const int down = X::kSpacing == 1 ? index / W::X::kKernel
                                      : __umulhi(2 * index, (1u << 31) / max(x.taps(), 1) + 1);
    return {down, int(index - down * x.taps())};
  }

  static INLINE typename W::Position position(uint32 pixel) {
    return W::template position<Y::kPositions, X::kPositions>(pixel);
  }

  // The result's pixel index for one of the phase's, or -1.
  INLINE int whole_pixel(int pixel) const {
    if constexpr (Y::kSpacing * X::kSpacing == 1) {
      return pixel;
    }
    const auto at = position(pixel);
    const int down = y.position(at.y);
    const int across = x.position(at.x);
    const bool is_inside = down < W::Y::kPositions && across < W::X::kPositions;
    return is_inside ? at.row * W::kPositions + down * W::X::kPositions + across : -1;
  }
};

// A matrix that exists nowhere: a row for each position of a phase, and `kChannels` columns for
// each of its taps.
//
// An image's channels are padded to 8. Of one with up to four, only 2 or 4 are taken, in smaller
// copies, so that a first layer does not multiply mostly zeros.
template <class W, int kChannels, class Image>
struct Windows {
  using Element = typename Image::Element;
  static constexpr int kRun = kChannels;
  static constexpr int kStride = divide_up(W::kTaps * kChannels, 8) * 8;
  static constexpr int kFarOutside = -(1 << 29);

  Image image;
  int pixels;
  Phase<W> phase{0};

  struct Row {
    int y;
    int x;
    int pixel;  // of the source at (y, x)
  };

  struct Column {
    int y;
    int x;
    int channel;
  };

  INLINE Row row(int pixel) const {
    const auto position = phase.position(pixel);
    const int y = phase.y.origin(position.y);
    const int x = phase.x.origin(position.x);
    return {pixel < pixels ? y : kFarOutside, x, W::source_pixel(position.row, y, x)};
  }

  INLINE Column column(uint32 index) const {
    const auto tap = phase.tap(index / kChannels);
    return {index / kChannels < phase.taps() ? phase.y.shift(tap.y) : kFarOutside,
            phase.x.shift(tap.x), int(index % kChannels)};
  }

  INLINE bool has(Row row, Column column) const {
    return uint32(row.y + column.y) < W::Y::kSources && uint32(row.x + column.x) < W::X::kSources;
  }

  INLINE const Element* at(Row row, Column column) const {
    return image.at(row.pixel + uint32(column.y) * W::X::kSources + column.x, column.channel);
  }
};

// A weight as the input gradient multiplies it: for each of a phase's taps, a row for each (padded)
// output.
template <class W, int kOutputs, int kChannels, class Weight>
struct WeightByTap {
  using Element = typename Weight::Element;
  using Row = const Element*;
  using Column = int;
  static constexpr int kRun = kChannels;
  static constexpr int kRowsATap = Rows<Real, kOutputs>::kStride;

  Weight weight;
  Phase<W> phase;

  INLINE Row row(uint32 index) const {
    const int output = index % kRowsATap;
    int tap = index / kRowsATap;
    const bool is_inside = tap < phase.taps() && output < kOutputs;
    if constexpr (W::Y::kSpacing * W::X::kSpacing > 1) {
      const auto own = phase.tap(tap);
      tap = phase.y.tap(own.y) * W::X::kKernel + phase.x.tap(own.x);
    }
    return is_inside ? weight.at(output, tap * kChannels) : nullptr;
  }

  INLINE Column column(int index) const { return index; }
  INLINE bool has(Row row, Column column) const { return row && column < kChannels; }
  INLINE const Element* at(Row row, Column column) const { return row + column; }
};

template <class T, class W, int kOutputs, int kChannels, class Place, class Image, class Weight,
          class Epilogue>
INLINE void convolve(Place place, int rows, Image image, Weight weight, Epilogue epilogue) {
  using Left = Windows<W, kChannels, Image>;
  const int pixels = rows * W::kPositions;
  matmul_by_rows<T>(
      place, place.part, pixels, Left::kStride, GatheredOperand<true, Left>{{image, pixels}},
      MatrixOperand<true, Weight>{weight, kOutputs}, [](int pixel) { return pixel; }, epilogue);
}

// Neighbouring parts are the phases of the same pixels, so they find their `grad` in the L2 cache.
template <class T, class W, int kOutputs, int kChannels, class Place, class Grad, class Weight,
          class Epilogue>
INLINE void convolve_input_gradient(Place place, int rows, Grad grad, Weight weight,
                                    Epilogue epilogue) {
  using Left = Windows<W, Grad::kStride, Grad>;
  using Right = WeightByTap<W, kOutputs, kChannels, Weight>;
  const Phase<W> phase(place.part);
  const int pixels = rows * phase.kPositions;
  matmul_by_rows<T>(
      place, place.part / phase.kPhases, pixels, phase.taps() * Grad::kStride,
      GatheredOperand<true, Left>{{grad, pixels, phase}},
      GatheredOperand<false, Right>{{weight, phase}},
      [&](int pixel) { return phase.whole_pixel(pixel); }, epilogue);
}

template <class T, class W, int kChannels, class Image, class Grad, class Sink>
INLINE void convolve_weight_gradient(Block block, int rows, int part_pixels, Image image, Grad grad,
                                     Sink sink) {
  using Right = Windows<W, kChannels, Image>;
  const int pixels = rows * W::kPositions;
  weight_gradient<T, false, Right::kStride>(
      block, pixels, part_pixels, GatheredOperand<false, Right>{{image, pixels}}, grad, sink);
}
