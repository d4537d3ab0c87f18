// A fused region in which a team of warps shares each row tile, and each takes some of its columns.
//
// So a warp holds, computes and compiles only its partition of every tensor. A matmul needs whole
// rows, which the team exchanges through the stash, with a barrier. The sums over rows follow the
// same barriers, which frees their terms' places in the stash early. Warps that are in no team
// compute all of those sums meanwhile, in a loop of their own.
#pragma once

#include "fused.cuh"

// As `block_barrier`, but not aligned, so the warps may wait at different places in the code.
template <bool kUsesWarpgroups>
INLINE void end_phase() {
  if constexpr (kUsesWarpgroups) {
    publish_to_warpgroups();
  }
  asm volatile("barrier.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// The fragments of a row that this warp has. The last warps move back inside the row, and so repeat
// some. All of them have a row of one fragment.
template <int kWidth, int kTeam>
struct Partition {
  static constexpr int kAll = fragments_for(kWidth);
  static constexpr int kFragments = divide_up(kAll, kTeam);

  static INLINE int member() { return own_warp() % kTeam; }

  static constexpr int first_of(int member) {
    const int first = member * kFragments;
    return kAll % kTeam == 0 || first < kAll - kFragments ? first : kAll - kFragments;
  }

  static INLINE int first() { return first_of(member()); }

  static INLINE bool is_repeated(int slot) {
    return kAll % kTeam != 0 && first() + slot < member() * kFragments;
  }
};

// The `Worker` (see pointwise.cuh) that such a warp is.
template <int kTeam>
struct TeamRows : WarpRows {
  static INLINE int row_tile() { return own_warp() / kTeam; }

  // For what all of the team have computed.
  static INLINE double2 counted_once(double2 sums) {
    return own_warp() % kTeam == 0 ? sums : double2{};
  }
};

template <int kWidth, int kTeam, class Visit>
INLINE void for_each_vec4(TeamRows<kTeam> team, int /* rows */, Visit visit) {
  using Mine = Partition<kWidth, kTeam>;
#pragma unroll
  for (int index = 0; index < 2 * Mine::kFragments; ++index) {
    visit(team.row(index % 2), Own{own_column(Mine::first() + index / 2), index / 2});
  }
}

// A warp's partition of a `RowTile`.
template <class T, int kWidth_, int kTeam>
struct TeamTile : RowTile<T, kFragmentSize * Partition<kWidth_, kTeam>::kFragments> {
  static constexpr int kWidth = kWidth_;
  using Mine = Partition<kWidth, kTeam>;

  // From fragment(across).
  template <class Make>
  static INLINE TeamTile of(Make fragment) {
    TeamTile tile;
#pragma unroll
    for (int slot = 0; slot < Mine::kFragments; ++slot) {
      tile.fragments[slot] = fragment(Mine::first() + slot);
    }
    return tile;
  }

  static INLINE TeamTile zeros() {
    return of([](int) { return converted<T>(Fragment<Real>{}); });
  }

  // visit(across, fragment), for those that no other warp visits.
  template <class Visit>
  INLINE void for_own_fragments(Visit visit) const {
#pragma unroll
    for (int slot = 0; slot < Mine::kFragments; ++slot) {
      if (!Mine::is_repeated(slot)) {
        visit(Mine::first() + slot, this->fragments[slot]);
      }
    }
  }

  INLINE void store(Own row, Own column, const Vec4<Real>& vec4) {
    this->fragments[column.slot].store(row.slot, padded_at(column, vec4));
  }

  static INLINE Vec4<Real> padded_at(Own column, const Vec4<Real>& vec4) {
    const bool is_whole = kWidth % kFragmentSize == 0 || column.slot + 1 < Mine::kFragments;
    return is_whole ? vec4 : padded<kWidth>(column, vec4);
  }
};

template <int kTeam, class T, int kWidth>
INLINE TeamTile<T, kWidth, kTeam> partition_of(TeamRows<kTeam>, const RowTile<T, kWidth>& whole) {
  using Mine = Partition<kWidth, kTeam>;
  TeamTile<T, kWidth, kTeam> tile;
#pragma unroll
  for (int index = 0; index < kTeam * Mine::kFragments; ++index) {
    const int member = index / Mine::kFragments;
    const int slot = index % Mine::kFragments;
    if (member == 0 || member == Mine::member()) {
      tile.fragments[slot] = whole.fragments[Mine::first_of(member) + slot];
    }
  }
  return tile;
}

template <int kTeam, int kWidth, class Epilogue>
INLINE void finish(TeamRows<kTeam> team, const TeamTile<Real, kWidth, kTeam>& produced,
                   Epilogue epilogue) {
  for_each_vec4<kWidth>(
      team, 0, [&](Own row, Own column) { epilogue(row, column)(produced.load(row, column)); });
}

// As `gather_row_tile`.
template <int kTeam, class Source>
INLINE TeamTile<Real, Source::kWidth, kTeam> gather_partition(Source source, uint32 index) {
  const uint32 indices[2] = {__shfl_sync(kAllLanes, index, 2 * lane_row()),
                             __shfl_sync(kAllLanes, index, 2 * lane_row() + 1)};
  return TeamTile<Real, Source::kWidth, kTeam>::of([&](int across) {
    Fragment<Real> fragment;
    fragment.store(0, source.load(indices[0], own_column(across)));
    fragment.store(1, source.load(indices[1], own_column(across)));
    return fragment;
  });
}

template <class T, int kTeam, class Matrix>
INLINE auto read_partition(TeamRows<kTeam> team, int rows, Matrix matrix) {
  return TeamTile<T, Matrix::kWidth, kTeam>::of(
      [&](int across) { return read_fragment<T>(matrix, rows, team, across); });
}

template <int kTeam, class Matrix, class Held>
INLINE void write_partition(TeamRows<kTeam> team, int rows, Matrix matrix, const Held& tile) {
  tile.for_own_fragments([&](int across, const auto& fragment) {
    write_fragment(fragment, matrix, rows, team, across);
  });
}

// With zeros in the rows from `rows` on, which keeps them out of the sums.
template <int kTeam, class T, int kWidth, class Held>
INLINE void stash_partition(TeamRows<kTeam> team, int rows, ChipMatrix<T, kWidth> chip,
                            const Held& tile) {
  tile.for_own_fragments([&](int across, const auto& held) {
    Fragment<T> fragment = converted<T>(held);
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      if (rows != kAllRows && team.row(slot) >= rows) {
        fragment.store(slot, {});
      }
    }
    chip.store(team.row_tile(), across, fragment);
  });
}

template <int kTeam, class T, int kWidth>
INLINE auto unstash_partition(TeamRows<kTeam> team, ChipMatrix<T, kWidth> chip) {
  return TeamTile<T, kWidth, kTeam>::of(
      [&](int across) { return chip.template load<false>(team.row_tile(), across); });
}

template <int kTeam, class T, int kWidth>
INLINE RowTile<T, kWidth> unstash_whole(TeamRows<kTeam> team, ChipMatrix<T, kWidth> chip) {
  RowTile<T, kWidth> row_tile;
#pragma unroll
  for (int across = 0; across < fragments_for(kWidth); ++across) {
    row_tile.fragments[across] = chip.template load<false>(team.row_tile(), across);
  }
  return row_tile;
}

// A matmul's start, from that fragment on.
INLINE Zeros moved_to(Zeros zeros, int /* across */) {
  return zeros;
}

INLINE ChipVector moved_to(ChipVector bias, int across) {
  bias.values += kFragmentSize * across;
  return bias;
}

template <bool kForward, class Unit, int kCount, class Start, class Left, class Weight>
INLINE void multiply_narrow(Unit, Fragment<Real> (&sums)[kCount], Start start, const Left& left,
                            Weight weight, int first) {
  Unit::template multiply<1, !kForward>(
      sums, start, [&](int) { return left.fragments[0]; }, weight, first);
}

// It leaves out the padding, which is most of a row of coordinates.
template <bool kForward, int kCount, class Start, class Left, class Weight>
INLINE void multiply_narrow(PlainFragments, Fragment<Real> (&sums)[kCount], Start start,
                            const Left& left, Weight weight, int first) {
  begin_sums(sums, start);
#pragma unroll
  for (int pair = 0; pair < divide_up(Left::kWidth, 2); ++pair) {
    const Vec4<Real> a = make_vec4([&](int i) {
      return __shfl_sync(kAllLanes, left.fragments[0].at(i % 2, pair % 2 * 2 + i / 2), pair / 2, 4);
    });
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const Vec4s<2> right = weight.template right_squares<!kForward>(first + n, 0, pair);
      PlainFragments::add_squares<false, !kForward>(sums[n], a, right);
    }
  }
}

// As `fused_matmul`, of a `left` of one fragment, which every warp has.
template <class Unit, bool kForward, int kWidth, int kTeam, class Start, class Left, class Weight>
INLINE auto team_matmul(TeamRows<kTeam>, Start start, const Left& left, Weight weight) {
  TeamTile<Real, kWidth, kTeam> result;
  const int first = Partition<kWidth, kTeam>::first();
  multiply_narrow<kForward>(Unit{}, result.fragments, moved_to(start, first), left, weight, first);
  return result;
}

// One of several matmuls with the same weight, such as a value's and its derivatives'.
template <class Result, class Start, class Left>
struct Product {
  Result& result;
  Start start;
  Left left;  // in the stash

  INLINE Product(Result& result, Start start, Left left)
      : result(result), start(start), left(left) {}
};

template <bool kForward, int kWidth, int kTeam, class Weight, class... Products>
INLINE void multiply_stashed(TensorFragments, TeamRows<kTeam> team, Weight weight,
                             Products... products) {
  constexpr int kCount = Partition<kWidth, kTeam>::kFragments;
  constexpr int kDepth = fragments_for((decltype(products.left)::kWidth, ...));
  const int first = Partition<kWidth, kTeam>::first();
  const auto for_each = [&](auto visit) { (visit(products), ...); };
  for_each([&](auto each) { begin_sums(each.result.fragments, moved_to(each.start, first)); });
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
    Fragment<typename Weight::Element> right[kCount];
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      right[n] = weight.template load<!kForward, true>(first + n, k);
    }
    for_each([&](auto each) {
      const auto left = each.left.template load<false>(team.row_tile(), k);
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        TensorFragments::mma(each.result.fragments[n], left, right[n]);
      }
    });
  }
}

// From the stash a lane can load any column of its rows, so no shuffle is needed.
template <bool kForward, int kWidth, int kTeam, class Weight, class... Products>
INLINE void multiply_stashed(PlainFragments, TeamRows<kTeam> team, Weight weight,
                             Products... products) {
  constexpr int kCount = Partition<kWidth, kTeam>::kFragments;
  constexpr int kDepth = fragments_for((decltype(products.left)::kWidth, ...));
  const int first = Partition<kWidth, kTeam>::first();
  const auto for_each = [&](auto visit) { (visit(products), ...); };
  for_each([&](auto each) { begin_sums(each.result.fragments, moved_to(each.start, first)); });
#pragma unroll 1
  for (int k = 0; k < kDepth; ++k) {
#pragma unroll(sizeof...(Products) * kCount > 4 ? 2 : 8)
    for (int pair = 0; pair < kFragmentSize / 2; ++pair) {
      Vec4s<2> right[kCount];
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        right[n] = weight.template right_squares<!kForward>(first + n, k, pair);
      }
      for_each([&](auto each) {
        const Vec4<Real> a = each.left.template square<false>(team.row_tile(), k, lane_row(), pair);
#pragma unroll
        for (int n = 0; n < kCount; ++n) {
          PlainFragments::add_squares<false, !kForward>(each.result.fragments[n], a, right[n]);
        }
      });
    }
  }
}

// The one at that index, without an array in memory.
template <class... Others>
INLINE int one_of(int index, int first, Others... others) {
  if constexpr (sizeof...(Others) > 0) {
    return index == 0 ? first : one_of(index - 1, others...);
  }
  return first;
}
