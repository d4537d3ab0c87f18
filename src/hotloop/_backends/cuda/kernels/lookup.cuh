// Look-ups in a table of `kEntries` rows, and the table's gradient.
//
// The gradient is summed in fixed point, since integer atomics give the same bits in any order. Its
// scale follows from the step's largest term and the number of terms, so no sum can overflow.
#pragma once

#include "row_loop.cuh"
#include "update.cuh"

// Negative for a bad id.
template <int kEntries>
INLINE int entry_of(Real id) {
  const bool is_whole = id >= 0 && id < Real(0x1p31) && floor(id) == id;
  return is_whole && int(id) < kEntries ? int(id) : -1;
}

// The id of a row of the output's stored matrix.
template <class Ids>
INLINE Real id_of_pixel(Ids ids, uint32 pixel) {
  return ids.value(pixel / Ids::kWidth, pixel % Ids::kWidth);
}

// A bad id gives NaN. A fused region's columns may lie past the table's padding.
template <int kEntries, class Table>
INLINE Vec4<Real> look_up(Table table, Real id, int column) {
  const int entry = entry_of<kEntries>(id);
  const Vec4<Real> vec4 = table.load(max(entry, 0), min(column, Table::kStride - 4));
  return make_vec4([&](int i) { return entry < 0 ? not_a_number<Real>() : vec4[i]; });
}

// With one id a row.
template <int kEntries, class Worker, class Ids, class Table, class Epilogue>
INLINE void lookup(Worker worker, int rows, const Ids& ids, Table table, Epilogue epilogue) {
  for_each_vec4<Table::kWidth>(worker, rows, [&](auto row, auto column) {
    const auto finish = epilogue(row, column);
    finish(look_up<kEntries>(table, ids.first(row), column));
  });
}

// A producer for row_loop.cuh.
template <int kEntries, class Ids, class Table>
INLINE auto looking_up(Ids ids, Table table) {
  return producing([=](int pixel, int column) {
    return look_up<kEntries>(table, id_of_pixel(ids, pixel), column);
  });
}

// Leaves the largest finite magnitude that each block has seen.
template <class Grad>
INLINE void largest_finite(Block block, int pixels, Grad grad, Real* parts) {
  Real own = 0;
  for_each_vec4<Grad::kWidth>(block, pixels, [&](int pixel, int column) {
    const Vec4<Real> vec4 = grad.load(pixel, column);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      own = isfinite(vec4[i]) ? fmax(own, fabs(vec4[i])) : own;
    }
  });
  const auto combine = [](Real a, Real b) { return fmax(a, b); };
  Real* by_warp = on_chip<Real>(0);
  own = combine_lanes<kWarp>(own, combine);
  if (threadIdx.x % kWarp == 0) {
    by_warp[own_warp()] = own;
  }
  __syncthreads();
  own = combine_parts(by_warp, kWarps, Real{0}, combine);
  if (threadIdx.x == 0) {
    parts[block.index] = own;
  }
}

// A term times 2^`exponent` is below 2^`bits`, and all of them together are below 2^62.
struct FixedPointScale {
  int bits;
  int exponent;

  // The whole warp must take part.
  INLINE FixedPointScale(const Real* parts, int count, int terms) : bits(30 + __clz(terms)) {
    const Real largest =
        combine_parts(parts, count, Real{0}, [](Real a, Real b) { return fmax(a, b); });
    exponent = largest > 0 ? bits - 1 - ilogb(largest) : 0;
  }
};

// [kLimbs][size] integers, and then a byte for each sum that marks a term that was not finite.
//
// One limb has over 30 bits below the largest term, and over 50 for a batch of a thousand. In
// float64, a second sums what the first has rounded off.
struct FixedPointSums {
  static constexpr int kLimbs = sizeof(Real) / sizeof(float);

  char* data;
  int64 size;

  INLINE int64* limb(int index) const { return reinterpret_cast<int64*>(data) + index * size; }
  INLINE uint8* marks() const { return reinterpret_cast<uint8*>(limb(kLimbs)); }

  INLINE void add(int64 offset, Real term, FixedPointScale scale) const {
    if (!isfinite(term)) {
      marks()[offset] = 1;
      return;
    }
    Real scaled = ldexp(term, scale.exponent);
#pragma unroll
    for (int index = 0; index < kLimbs; ++index) {
      const Real whole = rint(scaled);
      if (whole != 0) {
        atomicAdd(reinterpret_cast<uint64*>(limb(index) + offset), uint64(int64(whole)));
      }
      scaled = ldexp(scaled - whole, scale.bits);
    }
  }

  INLINE Vec4<Real> load(int64 offset, FixedPointScale scale) const {
    const auto at = [&](int index) {
      return *reinterpret_cast<const Vec4<int64>*>(limb(index) + offset);
    };
    const Vec4<int64> high = at(0);
    const Vec4<int64> low = at(kLimbs - 1);
    const Vec4<uint8> marked = *reinterpret_cast<const Vec4<uint8>*>(marks() + offset);
    return make_vec4([&](int i) {
      const Real rest = kLimbs > 1 ? ldexp(Real(low[i]), -scale.bits) : 0;
      return marked[i] ? not_a_number<Real>() : ldexp(Real(high[i]) + rest, -scale.exponent);
    });
  }
};

INLINE void clear_sums(Block block, FixedPointSums sums) {
  for (int64 offset = 4 * block.thread(); offset < sums.size; offset += 4 * block.threads()) {
#pragma unroll
    for (int index = 0; index < sums.kLimbs; ++index) {
      *reinterpret_cast<Vec4<int64>*>(sums.limb(index) + offset) = {};
    }
    *reinterpret_cast<Vec4<uint8>*>(sums.marks() + offset) = {};
  }
}

// A thread takes one value, so that a warp's atomics fall into few cache lines.
template <int kEntries, class Ids, class Grad>
INLINE void add_lookup_gradients(Block block, int pixels, Ids ids, Grad grad, FixedPointSums sums,
                                 FixedPointScale scale) {
#pragma unroll 1
  for (uint64 item = block.thread(); item < uint64(pixels) * Grad::kWidth;
       item += block.threads()) {
    const int pixel = item / Grad::kWidth;
    const int column = item % Grad::kWidth;
    const Real term = grad.value(pixel, column);
    if (const int entry = entry_of<kEntries>(id_of_pixel(ids, pixel)); entry >= 0) {
      sums.add(int64{entry} * Grad::kStride + column, term, scale);
    }
  }
}

template <class Sink>
INLINE void lookup_gradient(Block block, FixedPointSums sums, FixedPointScale scale, Sink sink) {
  fill_sink(block, sums.size, [&](int64 offset) { return sums.load(offset, scale); }, sink);
}
