// The tile primitive: a block computes one tile of a * b, and hands it to an epilogue by quads.
//
// Slices of the depth stream through a ring of stages in shared memory, and a team multiplies them.
// Its sums meet in shared memory, in a fixed order, which also gives the epilogue whole rows to
// load and store. Where they would take more room than the stages, they go in two bands: the upper
// half of each warp's rows, and then the lower.
//
// A long sum would drift in float32. So it goes in runs of slices, which are added in float64.
#pragma once

#include "common.cuh"
#include "lines.cuh"
#include "warp_team.cuh"
#if CAPABILITY == 90
#include "warpgroup_team.cuh"
#endif

template <class Unit_, int kRows_, int kColumns_, int kDepth_, int kWarpRows_, int kWarpColumns_,
          int kStages_, int kBands_, bool kIsSwizzled_, int kRunSlices_ = 0>
struct Tiling {
  using Unit = Unit_;
  static constexpr int kRows = kRows_;
  static constexpr int kColumns = kColumns_;
  static constexpr int kDepth = kDepth_;  // of a slice
  static constexpr int kWarpRows = kWarpRows_;
  static constexpr int kWarpColumns = kWarpColumns_;
  static constexpr int kStages = kStages_;
  static constexpr int kBands = kBands_;
  static constexpr bool kIsSwizzled = kIsSwizzled_;
  static constexpr int kRunSlices = kRunSlices_;  // 0 if the sum is short
  static constexpr int kBandRows = kRows / kBands;
  static constexpr int kWarpsAcross = kColumns / kWarpColumns;
  static constexpr int kWarpsInPlane = kRows / kWarpRows * kWarpsAcross;
  static constexpr int kPlanes = kWarps / kWarpsInPlane;
  static constexpr int kSumStride = kColumns + 8;

  static_assert(kDepth % (kPlanes * Unit::kStep) == 0);
  static_assert(kBands == 1 || (kBands == 2 && kWarpRows == 64));

  static INLINE int tile_row(int band, uint32 row) {
    constexpr int kRun = kWarpRows / kBands;
    return kBands == 1 ? row : row / kRun * kWarpRows + band * kRun + row % kRun;
  }
};

// The tile at (row, column), summed over depths from `first_depth` to `last_depth`, which is a
// whole number of slices or the operands' end. An empty range must start at that end.
template <class T, class A, class B>
class TileSum {
  using Element = typename T::Unit::Element;
  using OwnTeam = Team<T, A::kDepthIsContiguous, B::kDepthIsContiguous>;
  using TileA = typename OwnTeam::TileA;
  using TileB = typename OwnTeam::TileB;
  static constexpr int kAhead = OwnTeam::kAhead;

 public:
  // There is at least one slice. Written with `max`, that sends NVRTC 13's optimizer into a loop.
  INLINE TileSum(A a, B b, int row, int column, int first_depth, int last_depth)
      : slices_((last_depth - first_depth - 1) / T::kDepth + 1),
        a_loader_(a.template loader<TileA>(row, first_depth)),
        b_loader_(b.template loader<TileB>(column, first_depth)) {}

  // With `kStartsEarly`, it does the waiting for the previous kernel, which must not write `b`.
  template <bool kStartsEarly>
  INLINE void fill_stages() {
    if constexpr (kStartsEarly) {
#pragma unroll 1
      for (int slice = 0; slice < kAhead; ++slice) {
        load_b(slice);
      }
      follow_previous_kernel();
    }
#pragma unroll 1
    for (int slice = 0; slice < kAhead; ++slice) {
      if constexpr (!kStartsEarly) {
        load_b(slice);
      }
      load_a(slice);
    }
  }

  // Calls finish(band) once each band's sums are in shared memory, for `total`.
  template <class Finish>
  INLINE void multiply(Finish finish) {
    OwnTeam team;
    if constexpr (T::kRunSlices == 0) {
      add_slices(team, 0, slices_);
    } else {
      add_runs(team);
    }
#pragma unroll 1
    for (int band = 0; band < T::kBands; ++band) {
      __syncthreads();
      team.store([](int row, int column) { return shared_sum(row, column); });
      __syncthreads();
      finish(band);
    }
  }

  static INLINE Quad<Real> total(int band_row, int tile_column) {
    Quad<Real> total = load_quad(shared_sum(band_row, tile_column));
#pragma unroll
    for (int other = 1; other < T::kPlanes; ++other) {
      const Quad<Real> part = load_quad(shared_sum(other * T::kBandRows + band_row, tile_column));
      total = make_quad([&](int i) { return total[i] + part[i]; });
    }
    return total;
  }

 private:
  INLINE void add_slices(OwnTeam& team, int slice, int end) {
    // If the loop could be passed over, the compiler would have warpgroups wait for each product.
#pragma unroll 1
    do {
      wait_for_copies<kAhead - 1>();
      team.receive();
      __syncthreads();
      team.add(
          a_tile(slice), b_tile(slice), [&] { load_b(slice + kAhead); },
          [&] { load_a(slice + kAhead); });
    } while (++slice < end);
    team.finish();
  }

  INLINE void add_runs(OwnTeam& team) {
    // Volatile keeps them in local memory, and leaves the registers to the inner loop.
    volatile double totals[T::kWarpRows * T::kWarpColumns / kWarp];
    team.for_each_sum([&](int index, Real&) { totals[index] = 0; });
    int slice = 0;
#pragma unroll 1
    do {
      add_slices(team, slice, min(slice + T::kRunSlices, slices_));
      slice += T::kRunSlices;
      team.for_each_sum([&](int index, Real& sum) {
        const double total = totals[index] + sum;
        totals[index] = total;
        sum = slice < slices_ ? 0 : Real(total);
      });
    } while (slice < slices_);
  }

  static INLINE TileA a_tile(uint32 slice) {
    return TileA(on_chip<Element>(0) + slice % T::kStages * (TileA::kSize + TileB::kSize));
  }

  static INLINE TileB b_tile(uint32 slice) { return TileB(a_tile(slice).data + TileA::kSize); }

  static INLINE Real* shared_sum(int row, int column) {
    return on_chip<Real>(0) + row * T::kSumStride + column;
  }

  INLINE void load_b(int slice) {
    // Without a branch, the compiler would wait for the route's loads half a slice sooner.
    if (0 < slice && slice <= slices_) {
      b_route_.land(b_tile(slice - 1));
    }
    if (slice < slices_) {
      b_loader_.start_next(b_route_.to(b_tile(slice)));
    }
  }

  INLINE void load_a(int slice) {
    if (slice < slices_) {
      a_loader_.start_next(a_tile(slice));
    }
    close_copy_group();
  }

  int slices_;
  typename A::template Loader<TileA> a_loader_;
  typename B::template Loader<TileB> b_loader_;
  typename OwnTeam::RouteB b_route_;
};

// A `TileSum`, of which epilogue(row, column)()(quad) gets each quad that is within `rows` and
// `columns`. Each of the first two calls may start loads; with `kStartsEarly`, the previous kernel
// must not write what the first one loads.
template <class T, bool kStartsEarly, class A, class B, class Epilogue>
INLINE void tile_product(A a, B b, int row, int column, int rows, int columns, int first_depth,
                         int last_depth, Epilogue epilogue) {
  TileSum<T, A, B> sum(a, b, row, column, first_depth, last_depth);
  constexpr int kQuadsAcross = T::kColumns / 4;
  constexpr int kRowsAtOnce = kThreads / kQuadsAcross;
  const int tile_column = threadIdx.x % kQuadsAcross * 4;
  const auto band_row = [](int turn) -> int {
    return turn * kRowsAtOnce + threadIdx.x / kQuadsAcross;
  };
  const auto begin = [&](int band, int turn) {
    return epilogue(min(row + T::tile_row(band, band_row(turn)), rows - 1),
                    min(column + tile_column, columns - 4));
  };
  const auto end = [&](int band, int turn, const auto& finish) {
    const int tile_row = T::tile_row(band, band_row(turn));
    if (tile_row < min(T::kRows, rows - row) && column + tile_column < columns) {
      finish(sum.total(band_row(turn), tile_column));
    }
  };
  constexpr int kTurns = divide_up(T::kBandRows, kRowsAtOnce);
  if constexpr (kTurns <= 2 && T::kBands == 1) {
    // A small tile is soon done, so its epilogue's loads had better be under way.
    const auto first = begin(0, 0);
    const auto second = begin(0, 1);
    sum.template fill_stages<kStartsEarly>();
    const auto finish_first = first();
    const auto finish_second = second();
    sum.multiply([&](int) {
      end(0, 0, finish_first);
      if constexpr (kTurns > 1) {
        end(0, 1, finish_second);
      }
    });
  } else {
    sum.template fill_stages<kStartsEarly>();
    // The larger the tile, the fewer other blocks there are to keep the memory busy.
    constexpr int kTogether = kTurns <= 8 ? 2 : kTurns / 4;
    sum.multiply([&](int band) {
#pragma unroll 1
      for (int turn = 0; turn < kTurns; turn += kTogether) {
        together<kTogether>([&](int n) {
          return [&, n, finish = begin(band, turn + n)()] { end(band, turn + n, finish); };
        });
      }
    });
  }
}

// The same with an epilogue of lines.cuh. The tile is the `index`th down of `rows` rows, at the
// columns of `place`. line_of(row) is a row's line, or negative.
template <class T, class Place, class A, class B, class LineOf, class Epilogue>
INLINE void product_by_lines(Place place, int index, int rows, int depth, A a, B b, LineOf line_of,
                             Epilogue epilogue) {
  const int first = index * T::kRows;
  if (first < rows) {
    using Sum = TileSum<T, A, B>;
    Sum sum(a, b, first, place.first_column, 0, depth);
    sum.template fill_stages<false>();
    sum.multiply([&](int band) {
      const auto line_of_band = [&](int band_row) {
        const int row = first + T::tile_row(band, band_row);
        return row < rows ? line_of(row) : -1;
      };
      finish_lines<T::kBandRows, 8 / T::kBands>(
          place, [](int row) { return Sum::total(row, Place::Grid::across() * 4); }, line_of_band,
          epilogue);
    });
  }
}
