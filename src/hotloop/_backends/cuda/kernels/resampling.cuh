// Resizes images by the stencils of hotloop/_graph/resampling.py, as a producer for row_loop.cuh.
#pragma once

#include "pooling.cuh"

template <int kSources_, int kPositions_, int kTaps_>
struct StencilSizes {
  static constexpr int kSources = kSources_;
  static constexpr int kPositions = kPositions_;
  static constexpr int kTaps = kTaps_;
};

// Repeats each source, or for a gradient sums each run of them.
template <int kSources, int kPositions, int kTaps>
struct EvenStencil : StencilSizes<kSources, kPositions, kTaps> {
  INLINE int source(uint32 position, int tap) const {
    return position / divide_up(kPositions, kSources) * kTaps + tap;
  }

  INLINE Real weight(int, int) const { return 1; }
};

template <int kSources, int kPositions, int kTaps>
struct StoredStencil : StencilSizes<kSources, kPositions, kTaps> {
  const int* firsts;
  const Real* weights;

  INLINE int source(int position, int tap) const {
    return min(__ldg(firsts + position) + tap, kSources - 1);
  }

  INLINE Real weight(int position, int tap) const {
    return __ldg(weights + position * kTaps + tap);
  }
};

template <class Input, class Y, class X>
INLINE auto resample(Input input, Y down, X across) {
  return producing([=](uint32 pixel, int column) {
    const int first_row = pixel / (Y::kPositions * X::kPositions) * Y::kSources;
    const int y = pixel / X::kPositions % Y::kPositions;
    const int x = pixel % X::kPositions;
    Accumulator<Y::kTaps * X::kTaps> totals[4] = {};
    for_each_in_grid<Y::kTaps, X::kTaps>([&](int y_tap, int x_tap) {
      const Real weight = down.weight(y, y_tap) * across.weight(x, x_tap);
      const int source =
          (first_row + down.source(y, y_tap)) * X::kSources + across.source(x, x_tap);
      const Vec4<Real> values = input.load(source, column);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        totals[i] += weight == 0 ? 0 : weight * values[i];
      }
    });
    return make_vec4([&](int i) { return Real(totals[i]); });
  });
}
