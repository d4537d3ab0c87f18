// Moves values by a table: slices, joins, transposes, repeats, and sums or maxima over an axis.
//
// The table is [term][offset in a unit of the output]. An entry is an offset in the inputs' units,
// laid end to end as they are stored, or -1 for nothing. Where values only ever move as whole
// vec4s, as in most slices and joins, it has one entry for each vec4.
#pragma once

#include "row_loop.cuh"
#include "update.cuh"

// Its entries start at `kStart`, and each of its units takes `kSize` elements.
template <class T, int kStart, int kSize>
struct TakeInput {
  static constexpr bool kIsRounded = sizeof(T) < sizeof(Real);

  const T* data;

  // A later input overrides this.
  INLINE void locate(int unit, int entry, const void*& address, bool& is_rounded) const {
    if (kStart == 0 || entry >= kStart) {
      address = data + (int64{unit} * kSize + (entry - kStart));
      is_rounded = kIsRounded;
    }
  }
};

// Gives read(pointer) for an entry that is not negative.
template <class Read, class... Inputs>
INLINE auto read_entry(int unit, int entry, Read read, Inputs... inputs) {
  const void* address = nullptr;
  bool is_rounded = false;
  (inputs.locate(unit, entry, address, is_rounded), ...);
  if constexpr ((Inputs::kIsRounded || ...)) {
    if (is_rounded) {
      return read(static_cast<const Half*>(address));
    }
  }
  return read(static_cast<const Real*>(address));
}

// value(unit, offset) gives a vec4 of the output, of which a unit takes `kSize` elements.
template <int kSize_, class Value>
struct Taken {
  static constexpr int kSize = kSize_;

  Value value;
};

template <int kTerms, int kSize, bool kIsMax, bool kMovesVec4s, class... Inputs>
INLINE auto taken(const int* table, Inputs... inputs) {
  static_assert(kTerms <= kMostTerms);
  const Real neutral = kIsMax ? -infinity<Real>() : 0;
  // Without branches, all the loads are in flight together. So nothing is read as entry 0.
  const auto term = [=](int unit, int64 index) {
    if constexpr (kMovesVec4s) {
      const int entry = table[index / 4];
      const auto read = [](const auto* source) { return load_vec4(source); };
      const Vec4<Real> vec4 = read_entry(unit, max(entry, 0), read, inputs...);
      return make_vec4([&](int i) { return entry < 0 ? neutral : vec4[i]; });
    } else {
      const Vec4<int> entries = *reinterpret_cast<const Vec4<int>*>(table + index);
      const auto read = [](const auto* source) { return widened(*source); };
      Vec4<Real> vec4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Real value = read_entry(unit, max(entries[i], 0), read, inputs...);
        vec4[i] = entries[i] < 0 ? neutral : value;
      }
      return vec4;
    }
  };
  const auto value = [=](int unit, int offset) {
    constexpr int kUnrolled = sizeof...(Inputs) > 4 ? 1 : kMovesVec4s ? 8 : 4;
    Vec4<Real> total = term(unit, offset);
#pragma unroll(kUnrolled)
    for (int index = 1; index < kTerms; ++index) {
      const Vec4<Real> next = term(unit, int64{index} * kSize + offset);
      total =
          make_vec4([&](int i) { return kIsMax ? larger(total[i], next[i]) : total[i] + next[i]; });
    }
    return total;
  };
  return Taken<kSize, decltype(value)>{value};
}

// A producer for row_loop.cuh. A unit of its output is `kUnitRows` rows of `kStride` columns.
template <int kUnitRows, int kStride, class Values>
INLINE auto taking(Values taken) {
  return producing([=](uint32 row, int column) {
    return taken.value(row / kUnitRows, row % kUnitRows * kStride + column);
  });
}

template <class Values, class Sink>
INLINE void take_gradient(Block block, Values taken, Sink sink) {
  fill_sink(block, Values::kSize, [&](int offset) { return taken.value(0, offset); }, sink);
}
