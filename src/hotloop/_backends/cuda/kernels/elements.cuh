// Maps, random fills, copies and sums of plain arrays, which have no padding and may start
// anywhere.
//
// A thread has many single elements in flight, each coalesced across its warp. That saturates the
// memory as vec4s would, and needs no alignment.
#pragma once

#include "random.cuh"
#include "row_loop.cuh"

constexpr int kElementsAThread = 32 / sizeof(Real);
constexpr int kCopyTileBits = 12;

// An array of one element, which stands for a number.
struct Single {
  const Real* data;
};

INLINE Real element(const Real* array, int64 index) {
  return array[index];
}

INLINE Real element(Single single, int64) {
  return *single.data;
}

INLINE Real element(double number, int64) {
  return number;
}

// `out` may be one of the inputs.
template <class Formula, class... Inputs>
INLINE void map_elements(Formula formula, int64 size, Real* out, Inputs... inputs) {
  const int64 first = int64{blockIdx.x} * (kElementsAThread * kThreads) + threadIdx.x;
  together<kElementsAThread>([&](int n) {
    const int64 index = first + n * kThreads;
    const auto loaded = [&](auto... values) {
      return [=] {
        if (index < size) {
          out[index] = formula(values...);
        }
      };
    };
    return loaded(element(inputs, min(index, size - 1))...);
  });
}

// A thread draws one vec4. `time` may be null.
template <class Formula, class... Numbers>
INLINE void draw_elements(Formula formula, int64 size, Real* out, uint64 seed, const double* time,
                          Numbers... numbers) {
  const int64 vec4 = int64{blockIdx.x} * kThreads + threadIdx.x;
  const Vec4<uint32> words = draw(seed, kMatrixStream, time ? int64(*time) : 0, vec4 >> 32, vec4);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (4 * vec4 + i < size) {
      out[4 * vec4 + i] = formula(words[i], numbers...);
    }
  }
}

template <class T>
INLINE Real to_real(T value) {
  return value;
}

INLINE Real to_real(Bfloat16 value) {
  return __uint_as_float(uint32{value.bits} << 16);
}

INLINE Real to_real(Float16 value) {
  return widen_float16(value);
}

struct CopyAxis {
  int64 size;
  int64 source_step;
  int64 out_step;
};

// The axes are those of `copy_axes` in view.py. A block takes a tile of the last two, which is
// 2^`across_bits` wide. A transposition reads it downwards, and transposes it in shared memory.
template <bool kTransposes, class Source>
INLINE void copy_tiles(const Source* source, Real* out, CopyAxis outer, CopyAxis middle,
                       CopyAxis down, CopyAxis across, int across_bits, int64 tiles) {
  constexpr int kIterations = (1 << kCopyTileBits) / kThreads;
  const int down_bits = kCopyTileBits - across_bits;
#pragma unroll 1
  for (int64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Source* from = source;
    Real* to = out;
    uint64 rest = tile;
    const auto enter = [&](CopyAxis axis, int bits) {
      const uint64 count = ((axis.size - 1) >> bits) + 1;
      const int64 first = rest % count << bits;
      rest /= count;
      from += first * axis.source_step;
      to += first * axis.out_step;
      return int(min(axis.size - first, int64{1} << bits));
    };
    const int width = enter(across, across_bits);
    const int height = enter(down, down_bits);
    enter(middle, 0);
    enter(outer, 0);
    // A word of padding after each column, or each 32 words, keeps both ways clear of conflicts.
    const auto transposed = [&](int y, int x) {
      const int slot = (x << down_bits) + y;
      return on_chip<Real>(0) + slot + (slot >> max(down_bits, 5));
    };
    const auto load = [&](int y, int x) {
      const bool is_inside = y < height && x < width;
      return is_inside ? to_real(from[y * down.source_step + x * across.source_step]) : 0;
    };
    if constexpr (kTransposes) {
      together<kIterations>([&](int iteration) {
        const int slot = iteration * kThreads + threadIdx.x;
        const int y = slot & ((1 << down_bits) - 1);
        const int x = slot >> down_bits;
        return [=, value = load(y, x)] { *transposed(y, x) = value; };
      });
      __syncthreads();
    }
    together<kIterations>([&](int iteration) {
      const int slot = iteration * kThreads + threadIdx.x;
      const int y = slot >> across_bits;
      const int x = slot & ((1 << across_bits) - 1);
      return [=, value = kTransposes ? *transposed(y, x) : load(y, x)] {
        if (y < height && x < width) {
          to[y * down.out_step + x * across.out_step] = value;
        }
      };
    });
    if constexpr (kTransposes) {
      __syncthreads();
    }
  }
}

// From [outer][length][inner] to [outer][parts][inner]; each of the outer * parts is a segment.
//
// A block's threads are 2^`across_bits` columns by 2^`down_bits` terms by as many segments as that
// leaves room for.
INLINE void sum_segments(const Real* source, Real* out, int64 segments, int64 parts, int64 length,
                         int64 inner, int part_length, int across_bits, int down_bits) {
  constexpr int kRun = 8;
  const uint32 blocks_across = ((inner - 1) >> across_bits) + 1;
  const int segment_bits = across_bits + down_bits;
  const int64 column =
      (int64{blockIdx.x % blocks_across} << across_bits) + (threadIdx.x & ((1 << across_bits) - 1));
  const int down = (threadIdx.x >> across_bits) & ((1 << down_bits) - 1);
  const int64 segment = int64{blockIdx.x / blocks_across} * (kThreads >> segment_bits) +
                        (threadIdx.x >> segment_bits);
  const bool has_work = segment < segments && column < inner;
  const int64 outer = parts == 1 ? segment : segment / parts;
  const int64 start = (segment - outer * parts) * part_length;
  const int count = has_work ? min(length - start, int64{part_length}) : 0;
  const Real* terms = source + ((outer * length + start + down) * inner + column);
  const int64 step = inner << down_bits;
  Real total = 0;
#pragma unroll 1
  for (int first = down; first < count; first += kRun << down_bits, terms += kRun * step) {
    Real run[kRun];
#pragma unroll
    for (int n = 0; n < kRun; ++n) {
      run[n] = first + (n << down_bits) < count ? terms[n * step] : 0;
    }
    total += ((run[0] + run[1]) + (run[2] + run[3])) + ((run[4] + run[5]) + (run[6] + run[7]));
  }
  Real* totals = on_chip<Real>(0) + threadIdx.x;
  for (int half = (1 << down_bits) / 2; half > 0; half /= 2) {
    if (down >= half && down < 2 * half) {
      *totals = total;
    }
    __syncthreads();
    if (down < half) {
      total += totals[half << across_bits];
    }
  }
  if (has_work && down == 0) {
    out[segment * inner + column] = total;
  }
}
