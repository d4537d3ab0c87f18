// Images from a data set in PyTorch's order, as `augmented` in hotloop/_graph/random.py defines it.
#pragma once

#include "random.cuh"
#include "row_loop.cuh"

// Where pixel `index` of a resized crop lies along one axis: between two of the image's.
template <int kSize>
struct Between {
  INLINE Between(uint32 word, uint32 step, uint32 index) {
    using Wide = unsigned long long;
    const Wide start = Wide(word >> 16) * (kSize - 1) * (kWholePixel - step) >> 16;
    const Wide place = start + Wide(index) * step;
    low = place >> 16;
    high = min(low + 1, uint32(kSize - 1));
    fraction = Real(uint32(place) >> 8 & 255) / 256;
  }

  INLINE Real blend(Real first, Real second) const {
    return first * (1 - fraction) + second * fraction;
  }

  uint32 low, high;
  Real fraction;
};

template <int kDown, int kAcross, class Value>
INLINE Real resized_pixel(const Value* plane, Vec4<uint32> words, uint32 y, uint32 x) {
  const uint32 side = kLeastSide + ((words[3] >> 16) * (kWholePixel - kLeastSide) >> 16);
  const uint32 skew = ((words[3] & 0xFFFF) * side >> 18) - (side >> 3);
  const Between<kDown> down(words[1], min(side + skew, uint32(kWholePixel)), y);
  const Between<kAcross> across(words[2], min(side - skew, uint32(kWholePixel)), x);
  const auto in_row = [&](uint32 row) {
    return across.blend(plane[row * kAcross + across.low], plane[row * kAcross + across.high]);
  };
  return down.blend(in_row(down.low), in_row(down.high));
}

template <int kDown, int kAcross, bool kFlips, int kMargin, bool kResizes, class Source>
INLINE auto gather_images(const Run* run, const Counters* counters, Source source) {
  constexpr int kPixels = kDown * kAcross;
  return producing([source, order = BatchOrder(run, counters), seed = run->seed,
                    draws = counters->draws](uint32 row, int column) {
    const int sample = row / kPixels;
    const Vec4<uint32> words = draw(seed, kAugmentStream, draws, sample, 0);
    uint32 y = row / kAcross % kDown;
    uint32 x = row % kAcross;
    x = kFlips && words[0] >> 31 ? kAcross - 1 - x : x;
    if constexpr (kMargin > 0) {
      y += __umulhi(words[1], 2 * kMargin + 1) - kMargin;
      x += __umulhi(words[2], 2 * kMargin + 1) - kMargin;
    }
    const auto* image = source.row(order[sample]);
    return make_vec4([&](int i) {
      const bool is_inside = column + i < Source::kWidth / kPixels && y < kDown && x < kAcross;
      const auto* plane = image + (column + i) * kPixels;
      if constexpr (kResizes) {
        return is_inside ? resized_pixel<kDown, kAcross>(plane, words, y, x) : 0;
      } else {
        return is_inside ? Real(plane[y * kAcross + x]) : 0;
      }
    });
  });
}
