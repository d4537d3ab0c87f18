// A hash grid's look-up. _graph/grid.py has the definition.
//
// A block takes some columns of one level, and a partition of the rows. So it finds that level in
// its shared memory, or else in the L2 cache, which the levels pass through one after another.
#pragma once

#include "column_major.cuh"
#include "row_loop.cuh"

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

// Rounded down, a position cannot reach the next cell.
INLINE float position_of(float x, float scale) {
  return __fmaf_rd(x, scale, 0.5f);
}

INLINE double position_of(double x, double scale) {
  return __fma_rd(x, scale, 0.5);
}

// The corners round a point. A coordinate is clamped, and NaN gives weights of NaN.
template <class Grid, bool kIsHashed>
class GridCell {
 public:
  template <class Point>
  INLINE GridCell(GridLevel level, const Point& point) : entries_(level.entries) {
    const Real scale = level.scale;
    uint32 stride = 1;
#pragma unroll
    for (int axis = 0; axis < Grid::kDimensions; ++axis) {
      const int order = Grid::kOrders >> 4 * axis & 15;
      const Real x = point.values[axis];
      const Real clamped = fmin(fmax(x, Real{0}), Real{1});
      const Real cell = floor(position_of(clamped, scale));
      const Real fraction = x == x ? fma(clamped, scale, Real{0.5} - cell) : x;
      Real upper = upper_weight<Grid::kSmoothstep>(fraction, order);
      if (order > 0) {
        upper *= x == x ? Real(x == clamped) : x;
      }
      weights_[axis][0] = (order == 0) - upper;
      weights_[axis][1] = upper;
      const uint32 step = kIsHashed ? grid_prime(axis) : stride;
      parts_[axis][0] = uint32(cell) * step;
      parts_[axis][1] = parts_[axis][0] + step;
      stride *= level.resolution;
    }
  }

  // Calls visit(entry, weight) for those on one side along the first axis. An entry counts from the
  // level's first. A derivative is not yet `rescaled`, so that one fixed-point scale suits all.
  template <class Visit>
  INLINE void for_corners_on(int side, Visit visit) const {
#pragma unroll
    for (int corner = 0; corner < 1 << Grid::kDimensions; corner += 2) {
      Real weight = side ? weights_[0][1] : weights_[0][0];
      uint32 entry = parts_[0][0] + side;
#pragma unroll
      for (int axis = 1; axis < Grid::kDimensions; ++axis) {
        const uint32 part = parts_[axis][corner >> axis & 1];
        weight *= weights_[axis][corner >> axis & 1];
        entry = kIsHashed ? entry ^ part : entry + part;
      }
      // The corners past the far edge wrap round, at most once unless the table is tiny.
      visit(kIsHashed              ? entry % Grid::kTableSize
            : Grid::kTableSize < 8 ? entry % entries_
                                   : min(entry, entry - entries_),
            weight);
    }
  }

  template <class Visit>
  INLINE void for_each_corner(Visit visit) const {
    for_corners_on(0, visit);
    for_corners_on(1, visit);
  }

 private:
  Real weights_[Grid::kDimensions][2];
  uint32 parts_[Grid::kDimensions][2];
  uint32 entries_;
};

// `kOrders` has a hexadecimal digit for each axis, the first axis lowest.
template <int kDimensions_, int kFeatures_, uint32 kTableSize_, bool kSmoothstep_, int kOrders_>
struct HashGrid {
  static constexpr int kDimensions = kDimensions_;
  static constexpr int kFeatures = kFeatures_;
  static constexpr uint32 kTableSize = kTableSize_;
  static constexpr bool kSmoothstep = kSmoothstep_;
  static constexpr int kOrders = kOrders_;
  static constexpr int kTotalOrder = kOrders % 15;  // the sum of its digits, which is at most 12

  struct Point {
    Real values[kDimensions];
  };

  const int* table_of_levels;

  INLINE GridLevel level_of(int column) const {
    return reinterpret_cast<const GridLevel*>(table_of_levels)[column / kFeatures];
  }

  // Of a column's first value in the table. Its others follow `kFeatures` apart.
  INLINE uint32 offset_of(int column) const {
    return level_of(column).first_entry * kFeatures + column % kFeatures;
  }

  // From a derivative by the place in a cell, to that by the point.
  static INLINE Real rescaled(Real value, GridLevel level) {
#pragma unroll
    for (int n = 0; n < kTotalOrder; ++n) {
      value *= level.scale;
    }
    return value;
  }

  // For the rows from `first` on, `step` apart: begin(row) starts other loads, and returns a
  // function of the row's cell.
  template <class Points, class Begin>
  static INLINE void for_each_cell(GridLevel level, Points points, int first, int step, int rows,
                                   Begin begin) {
    if (level.resolution == 0) {
      walk<true>(level, points, first, step, rows, begin);
    } else {
      walk<false>(level, points, first, step, rows, begin);
    }
  }

 private:
  // So many rows' loads are in flight together.
  static constexpr int kTogether = kDimensions <= 2 ? 4 : 2;

  template <bool kIsHashed, class Points, class Begin>
  static INLINE void walk(GridLevel level, Points points, int first, int step, int rows,
                          Begin begin) {
#pragma unroll 1
    for (; first < rows; first += kTogether * step) {
      together<kTogether>([&](int n) {
        const int row = min(first + n * step, rows - 1);
        Point point;
#pragma unroll
        for (int axis = 0; axis < kDimensions; ++axis) {
          point.values[axis] = points.value(row, axis);
        }
        return [=, finish = begin(row)] {
          if (first + n * step < rows) {
            finish(GridCell<HashGrid, kIsHashed>(level, point));
          }
        };
      });
    }
  }
};

// A block's work: the job's `task`, and one of `parts` partitions of the rows. `kLanes` share a row.
template <int kLanes = 1>
struct GridTask {
  static constexpr int kRows = kThreads / kLanes;

  int task;
  int first_row;
  int step;

  INLINE GridTask(Block block, int parts)
      : task(block.index / parts),
        first_row(block.index % parts * kRows + threadIdx.x / kLanes),
        step(parts * kRows) {}
};

// Of `kRun` columns from `column` on. values(entry) gives theirs.
template <int kRun, class Grid, class Points, class Values, class Output>
INLINE void blend_columns(GridTask<> own, int rows, int column, Grid grid, Points points,
                          Values values, Output output) {
  const GridLevel level = grid.level_of(column);
  Grid::for_each_cell(level, points, own.first_row, own.step, rows, [&](int row) {
    return [&, row](const auto& cell) {
      Real sums[kRun] = {};
      cell.for_each_corner([&](uint32 entry, Real weight) {
        const Piece<kRun> run = values(entry);
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          sums[i] = fma(Grid::rescaled(weight, level), run.values[i], sums[i]);
        }
      });
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        store_value(output.at(row, column + i), sums[i]);
      }
    };
  });
}

// A task is `kRun` columns.
template <int kRun, class Grid, class Points, class Output>
INLINE void blend(Block block, int rows, int parts, Grid grid, Points points, const Real* table,
                  Output output) {
  const GridTask<> own(block, parts);
  const Real* __restrict__ first = table + grid.offset_of(own.task * kRun);
  const auto values = [=](uint32 entry) {
    return *reinterpret_cast<const Piece<kRun>*>(first + entry * Grid::kFeatures);
  };
  blend_columns<kRun>(own, rows, own.task * kRun, grid, points, values, output);
}

// The same bits. A task is one column, whose values fit in shared memory.
template <class Grid, class Points, class Output>
INLINE void blend_on_chip(Block block, int rows, int parts, Grid grid, Points points,
                          const Real* table, Output output) {
  const GridTask<> own(block, parts);
  const Real* first = table + grid.offset_of(own.task);
  const uint32 entries = grid.level_of(own.task).entries;
  Piece<1>* held = on_chip<Piece<1>>(0);
#pragma unroll 8
  for (uint32 entry = threadIdx.x; entry < entries; entry += kThreads) {
    start_copy<sizeof(Real), true>(held + entry, first + entry * Grid::kFeatures, true);
  }
  close_copy_group();
  wait_for_copies<0>();
  __syncthreads();
  const auto values = [=](uint32 entry) { return held[entry]; };
  blend_columns<1>(own, rows, own.task, grid, points, values, output);
}
