// Jobs in which each vec4 of a tensor is independent: gather, map and scatter.
//
// An epilogue is a generated function. epilogue(row, column) starts to load its other inputs, and
// returns a function of the produced vec4, which applies the fused formulas and stores the outputs.
//
// A `Worker` is a `Block` with its operands in memory, or a warp of a fused region with them in
// registers (fragment.cuh). A warp visits all of its 16 rows, even those past the batch.
#pragma once

#include "common.cuh"
#include "random.cuh"

// Calls visit(row, column) for each vec4 of the batch, padding included.
template <int kWidth, class Visit>
INLINE void for_each_vec4(Block block, int rows, Visit visit) {
  constexpr int kVec4S = Rows<Real, kWidth>::kVec4S;
#pragma unroll 1
  for (uint64 vec4 = block.thread(); vec4 < uint64(rows) * kVec4S; vec4 += block.threads()) {
    visit(static_cast<int>(vec4 / kVec4S), static_cast<int>(vec4 % kVec4S) * 4);
  }
}

template <class T>
INLINE T* source_array(const RunState* run, int source) {
  T* array = reinterpret_cast<T*>(run->sources[source]);
  __builtin_assume(__isGlobal(array));
  return array;
}

// An array of the data set. Its rows have no padding.
template <class T, int kWidth_, bool kIsAligned>
struct Gathered {
  static constexpr int kWidth = kWidth_;

  const T* data;

  INLINE Gathered(const RunState* run, int source) : data(source_array<const T>(run, source)) {}

  INLINE const T* row(uint32 index) const { return data + uint64{index} * kWidth; }

  INLINE Vec4<Real> load(uint32 index, int column) const {
    const T* values = row(index) + column;
    if constexpr (kIsAligned && kWidth % 4 == 0) {
      return column < kWidth ? load_vec4(values) : Vec4<Real>{};
    } else {
      return make_vec4([&](int i) { return column + i < kWidth ? Real(values[i]) : Real{0}; });
    }
  }
};

template <class Source, class Epilogue>
INLINE void gather(Block block, int rows, Source source, BatchOrder order, Epilogue epilogue) {
  for_each_vec4<Source::kWidth>(block, rows, [&](int row, int column) {
    const auto finish = epilogue(row, column);
    finish(source.load(order[row], column));
  });
}

template <int kWidth>
INLINE Real* batch_results(const RunState* run, int source) {
  return source_array<Real>(run, source) + run->position * kWidth;
}

// The caller's array has no padding, and may start anywhere.
template <class Worker, class Input>
INLINE void scatter(Worker worker, int rows, Real* results, const Input& input) {
  constexpr int kWidth = Input::kWidth;
  const bool holds_whole_vec4s =
      kWidth % 4 == 0 && reinterpret_cast<uint64>(results) % alignof(Vec4<Real>) == 0;
  for_each_vec4<kWidth>(worker, rows, [&](auto row, auto column) {
    if (row < rows) {
      store_plain_vec4(results + int64{row} * kWidth + column, input.load(row, column),
                       kWidth - column, holds_whole_vec4s);
    }
  });
}
