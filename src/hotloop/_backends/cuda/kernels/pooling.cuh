// Poolings and their gradients, as producers for row_loop.cuh.
//
// A gradient's thread owns a pixel and visits the windows that cover it, so overlapping windows
// need no atomics. A tap outside the image loads the nearest pixel: without
// branches, all of a window's loads are in flight together.
#pragma once

#include "row_loop.cuh"
#include "window.cuh"

// Calls visit(down, across). A large grid is not unrolled whole.
template <int kDown, int kAcross, class Visit>
INLINE void for_each_in_grid(Visit visit) {
  constexpr int kMostUnrolled = 16;
  constexpr int kUnrolledDown = kDown * kAcross <= kMostUnrolled ? kDown : 1;
  constexpr int kUnrolledAcross = kAcross <= kMostUnrolled ? kAcross : 8;
#pragma unroll(kUnrolledDown)
  for (int down = 0; down < kDown; ++down) {
#pragma unroll(kUnrolledAcross)
    for (int across = 0; across < kAcross; ++across) {
      visit(down, across);
    }
  }
}

INLINE int nearest(int index, int size) {
  return min(max(index, 0), size - 1);
}

// Calls visit(pixel, tap, is_inside) for each tap of a window. One outside is the nearest inside.
template <class W, class Visit>
INLINE void for_each_tap(typename W::Position window, Visit visit) {
  using Y = typename W::Y;
  using X = typename W::X;
  const int top = Y::origin(window.y);
  const int left = X::origin(window.x);
  for_each_in_grid<Y::kKernel, X::kKernel>([&](int down, int across) {
    const int y = Y::may_be_outside(down) ? nearest(top + down, Y::kSize) : top + down;
    const int x = X::may_be_outside(across) ? nearest(left + across, X::kSize) : left + across;
    visit(W::source_pixel(window.row, y, x), (y - top) * X::kKernel + x - left,
          y == top + down && x == left + across);
  });
}

// Calls visit(pixel, y, x, tap, covers) for each window that may cover a pixel.
template <class W, class Visit>
INLINE void for_each_cover(typename W::Position pixel, Visit visit) {
  using Y = typename W::Y;
  using X = typename W::X;
  const uint32 top = Y::origin(pixel.y);
  const uint32 left = X::origin(pixel.x);
  for_each_in_grid<divide_up(Y::kKernel, Y::kStride), divide_up(X::kKernel, X::kStride)>(
      [&](int up, int back) {
        const int y = top / Y::kStride - up;
        const int x = left / X::kStride - back;
        const int down = top % Y::kStride + up * Y::kStride;
        const int across = left % X::kStride + back * X::kStride;
        const int near_y = nearest(y, Y::kOutputs);
        const int near_x = nearest(x, X::kOutputs);
        visit(W::source_pixel(pixel.row, near_y, near_x), near_y, near_x,
              down * X::kKernel + across,
              y == near_y && x == near_x && down < Y::kKernel && across < X::kKernel);
      });
}

// Of a vec4 for each tap of a window, or for each window that covers a pixel.
template <class W>
struct WindowSum {
  Accumulator<W::kTaps> totals[4] = {};

  template <class Term>
  INLINE void add(Term term) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      totals[i] += term(i);
    }
  }

  INLINE Vec4<Real> vec4() const {
    return make_vec4([&](int i) { return Real(totals[i]); });
  }
};

template <class W, bool kCountsPadding>
INLINE Real divisor(int y, int x) {
  return W::Y::template divisor<kCountsPadding>(y) * W::X::template divisor<kCountsPadding>(x);
}

INLINE void store_choices(decltype(nullptr), int, int, const Vec4<int>&) {}

template <class Choices>
INLINE void store_choices(Choices choices, int pixel, int column, const Vec4<int>& taps) {
  using Tap = typename Choices::Element;
  *reinterpret_cast<Vec4<Tap>*>(choices.at(pixel, column)) = {
      {Tap(taps[0]), Tap(taps[1]), Tap(taps[2]), Tap(taps[3])}};
}

// formula(column)(vec4) gives what is compared. `choices` may be nullptr. A tap outside repeats its
// neighbour, which changes neither the first of equals nor the last NaN.
template <class W, class Input, class Choices, class Formula>
INLINE auto max_pool(Input input, Choices choices, Formula formula) {
  return [=](int column) {
    return [=, key_of = formula(column)](int pixel) {
      Vec4<Real> largest{};
      Vec4<Real> chosen{};
      Vec4<int> taps{};
      bool is_first = true;
      for_each_tap<W>(W::position(pixel), [&](int source, int tap, bool) {
        const Vec4<Real> values = input.load(source, column);
        const Vec4<Real> keys = key_of(values);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const bool wins = is_first || beats(keys[i], largest[i]);
          largest[i] = wins ? keys[i] : largest[i];
          chosen[i] = wins ? values[i] : chosen[i];
          taps[i] = wins ? tap : taps[i];
        }
        is_first = false;
      });
      return [=] {
        store_choices(choices, pixel, column, taps);
        return chosen;
      };
    };
  };
}

template <class W, class Grad, class Choices>
INLINE auto max_pool_gradient(Grad grad, Choices choices) {
  return producing([=](int pixel, int column) {
    WindowSum<W> total;
    for_each_cover<W>(W::position(pixel), [&](int source, int, int, int tap, bool covers) {
      const Vec4<Real> terms = grad.load(source, column);
      const auto taps =
          *reinterpret_cast<const Vec4<typename Choices::Element>*>(choices.at(source, column));
      total.add([&](int i) { return covers & (taps[i] == tap) ? terms[i] : 0; });
    });
    return total.vec4();
  });
}

// The gradient of a 2x2 max pooling, as a map's output: each value goes to its window's choice.
template <int kWindowsAcross, class Output>
INLINE void store_unpooled(Output output, uint32 window, int column, const Vec4<Real>& choices,
                           const Vec4<Real>& grad) {
  const int corner = 4 * window - 2 * (window % kWindowsAcross);
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) {
    output.store(corner + tap / 2 * 2 * kWindowsAcross + tap % 2, column,
                 make_vec4([&](int i) { return choices[i] == tap ? grad[i] : 0; }));
  }
}

// formula(column)(vec4) gives what is averaged.
template <class W, bool kCountsPadding, class Input, class Formula>
INLINE auto average_pool(Input input, Formula formula) {
  return [=](int column) {
    return [=, term_of = formula(column)](int pixel) {
      const auto window = W::position(pixel);
      WindowSum<W> sum;
      for_each_tap<W>(window, [&](int source, int, bool is_inside) {
        const Vec4<Real> terms = term_of(input.load(source, column));
        sum.add([&](int i) { return is_inside ? terms[i] : 0; });
      });
      const Vec4<Real> total = sum.vec4();
      const Real count = divisor<W, kCountsPadding>(window.y, window.x);
      return [=] { return make_vec4([&](int i) { return total[i] / count; }); };
    };
  };
}

// Its sums are short, since a large window is averaged one axis at a time.
template <class W, bool kCountsPadding, class Grad>
INLINE auto average_pool_gradient(Grad grad) {
  return producing([=](int pixel, int column) {
    Vec4<Real> total{};
    for_each_cover<W>(W::position(pixel), [&](int source, int y, int x, int, bool covers) {
      const Vec4<Real> terms = grad.load(source, column);
      const Real fraction = divide_approx(Real{1}, divisor<W, kCountsPadding>(y, x));
      total = make_vec4([&](int i) { return total[i] + (covers ? terms[i] * fraction : 0); });
    });
    return total;
  });
}
