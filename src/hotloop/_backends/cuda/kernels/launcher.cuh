// The kernels around a small call's step. They read and write page-locked host memory, so that the
// whole call is one graph of kernels, with no copy engine to wait for.
#pragma once

#include "common.cuh"
#include "elements.cuh"

// As `TYPES` in foreign.py. The last are bytes that stay bytes.
enum StagedType { kFloat32, kFloat64, kInt64, kInt32, kUint8, kFloat16, kBfloat16, kBool, kBytes };

// An array on its way to the step. It has no `destination` if the step reads it where it lies.
struct Staged {
  int64 source;
  int64 destination;
  int64 bounds;  // as in `Port`, or 0
  int64 width;
  int64 type;
};

// Past the caches, since the host changes it between launches.
template <class T>
INLINE T fresh(int64 address, int64 index) {
  return reinterpret_cast<const volatile T*>(address)[index];
}

// The host has a `Run`, and then a table of `Staged`.
INLINE void begin_call(int64 host, int64 record, int64 table, int64 table_words) {
  constexpr int kRecordWords = sizeof(Run) / sizeof(int64);
#pragma unroll 2
  for (int word = threadIdx.x; word < kRecordWords + table_words; word += kThreads) {
    const int64 to = word < kRecordWords ? record : table - sizeof(Run);
    reinterpret_cast<int64*>(to)[word] = fresh<int64>(host, word);
  }
}

INLINE Real staged_value(const Staged& array, int64 index) {
  switch (array.type) {
    case kFloat32:
      return fresh<float>(array.source, index);
    case kFloat64:
      return fresh<double>(array.source, index);
    case kInt64:
      return fresh<int64>(array.source, index);
    case kInt32:
      return fresh<int>(array.source, index);
    case kUint8:
    case kBool:
      return fresh<uint8>(array.source, index);
    case kFloat16:
      return to_real(Float16{fresh<unsigned short>(array.source, index)});
    default:
      return to_real(Bfloat16{fresh<unsigned short>(array.source, index)});
  }
}

// Each array has so many `blocks`. A value out of bounds stops the step, as a bad loss would.
INLINE void stage_arrays(int64 record, int64 table, int64 blocks) {
  Run* run = reinterpret_cast<Run*>(record);
  const Staged array = reinterpret_cast<const Staged*>(table)[blockIdx.x / int(blocks)];
  const Block block{int(blockIdx.x % int(blocks)), int(blocks)};
  const int64 count = run->rows * array.width;
  if (array.type == kBytes) {  // both ends have room for whole words
    for (int64 word = block.thread(); 8 * word < count; word += block.threads()) {
      reinterpret_cast<int64*>(array.destination)[word] = fresh<int64>(array.source, word);
    }
    return;
  }
  const Real* bounds = reinterpret_cast<const Real*>(array.bounds);
  for (int64 index = block.thread(); index < count; index += block.threads()) {
    const Real value = staged_value(array, index);
    if (array.destination) {
      reinterpret_cast<Real*>(array.destination)[index] = value;
    }
    if (bounds) {
      const Real* own = bounds + index % array.width;
      const bool has_fraction = own[2 * array.width] > 0 && floor(value) < value;
      if (has_fraction || !(value >= own[0] && value <= own[array.width])) {
        run->diverged = 1;
      }
    }
  }
}

// The host gets `diverged`, `overflowed` and the step's totals, as doubles.
INLINE void end_call(int64 host, int64 record, int64 history, int64 totals) {
  const Run* run = reinterpret_cast<const Run*>(record);
  double* out = reinterpret_cast<double*>(host);
  if (threadIdx.x == 0) {
    out[0] = run->diverged;
    out[1] = run->overflowed;
  }
  if (threadIdx.x < totals) {
    out[2 + threadIdx.x] = reinterpret_cast<const double*>(history)[threadIdx.x];
  }
}
