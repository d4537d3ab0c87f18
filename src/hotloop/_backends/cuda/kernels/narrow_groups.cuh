// Depthwise convolution, and others whose groups are too narrow or too odd for the tensor cores.
//
// As in row_loop.cuh, a thread keeps one vec4 of columns. It takes a strip of `kStrip` neighbouring
// pixels at a time. Their taps overlap at offsets that are constants, so the compiler loads each
// source once.
#pragma once

#include "pooling.cuh"

// In each of the groups, `kShare` columns of a result read the same `kDepth` channels of a source.
template <int kGroups, int kShare_, int kDepth_>
struct Grouping {
  static constexpr int kShare = kShare_;
  static constexpr int kDepth = kDepth_;
  static constexpr int kColumns = kGroups * kShare;
  static constexpr int kRun = kDepth % 4 == 0 ? 4 : kDepth == 2 ? 2 : 1;  // that one load may give

  // For each column of a vec4, channel `first + more` of its group. `more` < kRun is a constant.
  template <class Image>
  static INLINE Vec4<Real> read(Image image, int pixel, uint32 column, int first, int more) {
    if constexpr (kShare == kDepth && 4 % kShare == 0) {
      const Vec4<Real> vec4 = image.load(pixel, column);
      return make_vec4([&](int i) { return vec4[i / kShare * kShare + more]; });
    } else if constexpr (kShare % 4 == 0) {
      const int channel = min(column, kColumns - 4u) / kShare * kDepth + first;
      return repeated(kRun == 4 ? image.load(pixel, channel)[more]
                                : image.value(pixel, channel + more));
    } else {
      return make_vec4([&](int i) {
        return image.value(pixel, min(column + i, kColumns - 1u) / kShare * kDepth + first + more);
      });
    }
  }
};

// Calls visit(position of its first pixel) for this thread's strips. A block's are neighbours, so
// it finds the rows above in the L1 cache.
template <class W, int kStrip, class Grid, class Visit>
INLINE void for_each_strip(int rows, int part, int parts, Visit visit) {
  constexpr int kStripsAcross = divide_up(W::X::kPositions, kStrip);
  const int strips = rows * (W::Y::kPositions * kStripsAcross);
  const int each = divide_up(strips, parts * Grid::kDown) * Grid::kDown;
  const int last = min(strips, (part + 1) * each);
#pragma unroll 1
  for (int strip = part * each + Grid::down(); strip < last; strip += Grid::kDown) {
    auto position = W::template position<W::Y::kPositions, kStripsAcross>(strip);
    position.x *= kStrip;
    visit(position);
  }
}

// What a tap reads at `y` and `x`, which are as for `AxisWalk::has_source`: zeros, if that is
// false.
template <class W, class G, class Image>
INLINE Vec4<Real> read_tap(Image image, int row, int y, int x, int column, int first, int more) {
  using Y = typename W::Y;
  using X = typename W::X;
  const int top = uint32(max(y, 0)) / Y::kSpacing;
  const int left = uint32(max(x, 0)) / X::kSpacing;
  const int pixel = W::source_pixel(row, min(top, Y::kSources - 1), min(left, X::kSources - 1));
  const Vec4<Real> values = G::read(image, pixel, column, first, more);
  const bool is_inside = Y::has_source(y) & X::has_source(x);
  return make_vec4([&](int i) { return is_inside ? values[i] : 0; });
}

// A weight's taps lie `kTapStride` apart. If it `kStages` them, the block first copies its columns'
// weights to shared memory, as [tap][channel][column].
template <class W, class G, bool kIsForward, int kTapStride, int kStrip, bool kStages, class Place,
          class Source, class Weight, class Epilogue>
INLINE void convolve_narrow_groups(Block block, Place place, int rows, Source source, Weight weight,
                                   Epilogue epilogue) {
  using Y = typename W::Y;
  using X = typename W::X;
  using Grid = typename Place::Grid;
  const int column = place.column();
  const auto stored = [&](uint32 tap, uint32 channel) {
    return make_vec4([&](int i) {
      const uint32 own = min(column + i, G::kColumns - 1);
      return kIsForward ? weight.value(own, tap * kTapStride + channel)
                        : weight.value(own / G::kShare * G::kDepth + channel,
                                       tap * kTapStride + own % G::kShare);
    });
  };
  Vec4<Real>* staged = on_chip<Vec4<Real>>(0) + Grid::across();
  if constexpr (kStages) {
    for (int n = Grid::down(); n < W::kTaps * G::kDepth && place.has_column(); n += Grid::kDown) {
      staged[n * Grid::kAcross] = stored(n / G::kDepth, n % G::kDepth);
    }
    __syncthreads();
  }
  if (!place.has_column()) {
    return;
  }
  constexpr int kUnrolledDown = W::kTaps * G::kRun <= 9 && G::kDepth == 1 ? Y::kKernel : 1;
  constexpr int kUnrolledAcross = X::kKernel * G::kRun <= 12 ? X::kKernel : 4 / G::kRun;
  const auto begin = epilogue(column);
  const int parts = block.count / Place::kBlocksAcross;
  for_each_strip<W, kStrip, Grid>(rows, place.part, parts, [&](typename W::Position at) {
    Accumulator<W::kTaps * G::kDepth> totals[kStrip][4] = {};
#pragma unroll(kUnrolledDown)
    for (int down = 0; down < Y::kKernel; ++down) {
      const int y = Y::origin(at.y) + Y::shift(down);
      if ((Y::kSpacing > 1 || kUnrolledDown < Y::kKernel) && !Y::has_source(y)) {
        continue;
      }
#pragma unroll 1
      for (int first = 0; first < G::kDepth; first += G::kRun) {
#pragma unroll(kUnrolledAcross)
        for (int across = 0; across < X::kKernel; ++across) {
#pragma unroll
          for (int more = 0; more < G::kRun; ++more) {
            const int tap = down * X::kKernel + across;
            const Vec4<Real> weights =
                kStages ? staged[(tap * G::kDepth + first + more) * Grid::kAcross]
                        : stored(tap, first + more);
#pragma unroll
            for (int n = 0; n < kStrip; ++n) {
              const int offset = X::origin(n) + X::shift(across);
              if (kStrip % X::kSpacing == 0 && offset % X::kSpacing != 0) {
                continue;  // a gap of the stride, in every strip
              }
              const int x = X::origin(at.x) - X::origin(0) + offset;
              const Vec4<Real> values = read_tap<W, G>(source, at.row, y, x, column, first, more);
#pragma unroll
              for (int i = 0; i < 4; ++i) {
                totals[n][i] += values[i] * weights[i];
              }
            }
          }
        }
      }
    }
    const int first_pixel = at.row * W::kPositions + at.y * X::kPositions;
    together<kStrip>([&](int n) {
      return [&, n, finish = begin(first_pixel + min(at.x + n, X::kPositions - 1))] {
        if (X::kPositions % kStrip == 0 || at.x + n < X::kPositions) {
          finish(make_vec4([&](int i) { return Real(totals[n][i]); }));
        }
      };
    });
  });
}

// A block sums a slice of its columns' gradients, `kDown` by `kAcross` taps of `G::kRun` channels,
// over a part of the pixels. `gradients` has an array of the weight's stored size for each part.
template <class W, class G, int kTapStride, int kRowStride, int kStrip, int kDown, int kAcross,
          class Place, class Image, class Grad>
INLINE void narrow_groups_weight_gradient(Block block, int rows, Image image, Grad grad,
                                          Real* gradients) {
  using Y = typename W::Y;
  using X = typename W::X;
  using Grid = typename Place::Grid;
  constexpr int kSlicesAcross = X::kKernel / kAcross;
  constexpr int kSlicesDeep = G::kDepth / G::kRun;
  constexpr int kSlices = Y::kKernel / kDown * kSlicesAcross * kSlicesDeep;
  const int slice = block.index % kSlices;
  const int top = slice / (kSlicesAcross * kSlicesDeep) * kDown;
  const int left = slice / kSlicesDeep % kSlicesAcross * kAcross;
  const int first = slice % kSlicesDeep * G::kRun;
  const Place place(Block{block.index / kSlices, block.count / kSlices});
  const int column = place.column();
  const auto for_each_sum = [](auto visit) {
#pragma unroll
    for (int n = 0; n < kDown * kAcross * G::kRun; ++n) {
      visit(n, n / (kAcross * G::kRun), n / G::kRun % kAcross, n % G::kRun);
    }
  };
  Sums sums[kDown * kAcross * G::kRun];
  const int parts = block.count / (kSlices * Place::kBlocksAcross);
  const int own_rows = place.has_column() ? rows : 0;
  for_each_strip<W, kStrip, Grid>(own_rows, place.part, parts, [&](typename W::Position at) {
    const int first_pixel = at.row * W::kPositions + at.y * X::kPositions;
    const int corner_y = Y::origin(at.y) + Y::shift(top);
    const int corner_x = X::origin(at.x) + X::shift(left);
#pragma unroll
    for (int n = 0; n < kStrip; ++n) {
      const Vec4<Real> loaded = grad.load(first_pixel + min(at.x + n, X::kPositions - 1), column);
      const bool is_real = X::kPositions % kStrip == 0 || at.x + n < X::kPositions;
      const Vec4<Real> dy = is_real ? loaded : Vec4<Real>{};
      for_each_sum([&](int index, int down, int across, int more) {
        const int x = corner_x + (n * X::kStride + X::shift(across));
        const Vec4<Real> values =
            read_tap<W, G>(image, at.row, corner_y + Y::shift(down), x, column, first, more);
        sums[index].add(make_vec4([&](int i) { return values[i] * dy[i]; }));
      });
    }
  });
  Real* own = gradients + (int64{place.part} * G::kColumns + column) * kRowStride;
  const int outputs = place.has_column() ? min(4, G::kColumns - column) : 0;
  for_each_sum([&](int index, int down, int across, int more) {
    const Vec4<Real> total = merge_down<Grid>(sums[index]).sums;
    const int input = ((top + down) * X::kKernel + left + across) * kTapStride + first + more;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (Grid::down() == 0 && i < outputs) {
        own[i * kRowStride + input] = total[i];
      }
    }
  });
  for (int n = Grid::down(); slice == 0 && n < outputs * kRowStride; n += Grid::kDown) {
    const int input = n % kRowStride;
    if (input >= W::kTaps * kTapStride || input % kTapStride >= G::kDepth) {
      own[n] = 0;  // the weight's padding
    }
  }
}
