// A hash grid's look-up, and its table's gradient. _graph/grid.py has the definition.
#pragma once

#include "lookup.cuh"

struct alignas(16) GridLevel {
  float scale;
  uint32 resolution;  // 0 if it is hashed
  uint32 entries;
  uint32 first_entry;
};

// The upper corner's weight at a fraction `w`, differentiated `order` times.
template <bool kSmoothstep>
INLINE Real upper_weight(Real w, int order) {
  if constexpr (!kSmoothstep) {
    return order == 0 ? w : 1;
  }
  return order == 0   ? w * w * (3 - 2 * w)
         : order == 1 ? 6 * w * (1 - w)
         : order == 2 ? 6 - 12 * w
                      : -12;
}

constexpr uint32 grid_prime(int axis) {
  return axis == 0 ? 1u : axis == 1 ? 2654435761u : axis == 2 ? 805459861u : 3674653429u;
}

// `kOrders` has a hexadecimal digit for each axis, the first axis lowest.
template <int kDimensions_, int kFeatures_, uint32 kTableSize, bool kSmoothstep, int kOrders>
struct HashGrid {
  static constexpr int kDimensions = kDimensions_;
  static constexpr int kFeatures = kFeatures_;
  static constexpr int kTotalOrder = kOrders % 15;  // the sum of its digits, which is at most 12

  const int* table_of_levels;

  INLINE GridLevel level_of(int column) const {
    return reinterpret_cast<const GridLevel*>(table_of_levels)[column / kFeatures];
  }

  // From a derivative by the place in a cell, to that by the point.
  static INLINE Real rescaled(Real value, GridLevel level) {
#pragma unroll
    for (int n = 0; n < kTotalOrder; ++n) {
      value *= level.scale;
    }
    return value;
  }

  // Calls visit(entry, weight). A coordinate is clamped, and NaN gives weights of NaN. A derivative
  // is not yet `rescaled`, so that one fixed-point scale suits all levels.
  template <class Point, class Visit>
  static INLINE void for_each_corner(GridLevel level, const Point& point, Visit visit) {
    const bool is_hashed = level.resolution == 0;
    const Real scale = level.scale;
    Real weights[kDimensions][2];
    uint32 parts[kDimensions][2];
    uint32 stride = 1;
#pragma unroll
    for (int axis = 0; axis < kDimensions; ++axis) {
      const int order = kOrders >> 4 * axis & 15;
      const Real x = point[axis];
      const Real clamped = fmin(fmax(x, Real{0}), Real{1});
      // The position is rounded, perhaps up to the next cell. Its distance from a corner is not.
      Real cell = floor(fma(clamped, scale, Real{0.5}));
      cell -= fma(clamped, scale, Real{0.5} - cell) < 0;
      const Real upper = upper_weight<kSmoothstep>(fma(clamped, scale, Real{0.5} - cell), order);
      const Real factor = x == x ? Real(order == 0 || x == clamped) : x;
      weights[axis][0] = factor * ((order == 0) - upper);
      weights[axis][1] = factor * upper;
      const uint32 step = is_hashed ? grid_prime(axis) : stride;
      parts[axis][0] = uint32(cell) * step;
      parts[axis][1] = parts[axis][0] + step;
      stride *= level.resolution;
    }
#pragma unroll
    for (int corner = 0; corner < 1 << kDimensions; ++corner) {
      Real weight = 1;
      uint32 hash = 0;
      uint32 plain = 0;
#pragma unroll
      for (int axis = 0; axis < kDimensions; ++axis) {
        weight *= weights[axis][corner >> axis & 1];
        hash ^= parts[axis][corner >> axis & 1];
        plain += parts[axis][corner >> axis & 1];
      }
      // The corners past the far edge wrap round, at most once unless the table is tiny.
      if constexpr (kTableSize < 8) {
        plain %= level.entries;
      }
      plain -= plain >= level.entries ? level.entries : 0;
      visit(level.first_entry + (is_hashed ? hash % kTableSize : plain), weight);
    }
  }
};

// A producer for row_loop.cuh.
template <int kWidth, class Grid, class Points>
INLINE auto blending(Grid grid, Points points, const Real* table) {
  constexpr int kRun = Grid::kFeatures % 4 == 0 ? 4 : 2 - Grid::kFeatures % 2;  // within a level
  return producing([=](int pixel, int column) {
    const Vec4<Real> point = points.load(pixel, 0);
    Vec4<Real> sums = repeated(0);
#pragma unroll
    for (int first = 0; first < 4; first += kRun) {
      const int own = min(column + first, kWidth - kRun);
      const GridLevel level = grid.level_of(own);
      Grid::for_each_corner(level, point, [&](uint32 entry, Real weight) {
        const Real* place = table + (entry * Grid::kFeatures + own % Grid::kFeatures);
        const Piece<kRun> run = *reinterpret_cast<const Piece<kRun>*>(place);
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          sums[first + i] = fma(Grid::rescaled(weight, level), run.values[i], sums[first + i]);
        }
      });
    }
    return sums;
  });
}

// The weights of a point's corners add up to at most 2^`headroom`, in magnitude.
template <int kDimensions>
INLINE FixedPointScale with_headroom(FixedPointScale scale, int headroom) {
  scale.exponent -= headroom;
  scale.bits -= kDimensions;  // each corner leaves its own remainder to a second limb
  return scale;
}

// A thread takes one value, so that an entry's atomics fall into one sector.
template <class Grid, class Points, class Grad>
INLINE void add_grid_gradients(Block block, int pixels, Grid grid, Points points, Grad grad,
                               FixedPointSums sums, FixedPointScale scale) {
#pragma unroll 1
  for (uint64 item = block.thread(); item < uint64(pixels) * Grad::kWidth;
       item += block.threads()) {
    const int pixel = item / Grad::kWidth;
    const int column = item % Grad::kWidth;
    const Real term = grad.value(pixel, column);
    Grid::for_each_corner(
        grid.level_of(column), points.load(pixel, 0), [&](uint32 entry, Real weight) {
          sums.add(entry * Grid::kFeatures + column % Grid::kFeatures, weight * term, scale);
        });
  }
}

template <int kLevels, class Grid, class Sink>
INLINE void grid_gradient(Block block, Grid grid, FixedPointSums sums, FixedPointScale scale,
                          Sink sink) {
  const auto level_at = [&](uint32 offset) {
    int level = 0;
    for (int step = 1 << (31 - __clz(kLevels)); step > 0; step /= 2) {
      const int next = min(level + step, kLevels - 1);
      const uint32 first = grid.level_of(next * Grid::kFeatures).first_entry;
      level = first * Grid::kFeatures <= offset ? next : level;
    }
    return grid.level_of(level * Grid::kFeatures);
  };
  const auto value = [&](int64 offset) {
    const Vec4<Real> vec4 = sums.load(offset, scale);
    return make_vec4([&](int i) {
      return Grid::kTotalOrder ? Grid::rescaled(vec4[i], level_at(offset + i)) : vec4[i];
    });
  };
  fill_sink(block, sums.size, value, sink);
}
