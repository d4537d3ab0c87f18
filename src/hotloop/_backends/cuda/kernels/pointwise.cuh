// Jobs in which each quad of a tensor is independent: gather, map and scatter.
//
// An epilogue is a generated function. epilogue(row, column) starts to load its other inputs, and
// returns a function of the produced quad, which applies the fused formulas and stores the outputs.
//
// A `Worker` is a `Block` with its operands in memory, or a warp of a chain with them in registers
// (patch.cuh). A warp visits all of its 16 rows, even those past the batch.
#pragma once

#include "common.cuh"
#include "random.cuh"

// Calls visit(row, column) for each quad of the batch, padding included.
template <int kWidth, class Visit>
INLINE void for_each_quad(Block block, int rows, Visit visit) {
  constexpr int kQuads = Rows<Real, kWidth>::kQuads;
#pragma unroll 1
  for (uint64 quad = block.thread(); quad < uint64(rows) * kQuads; quad += block.threads()) {
    visit(static_cast<int>(quad / kQuads), static_cast<int>(quad % kQuads) * 4);
  }
}

template <class T>
INLINE T* source_array(const Run* run, int source) {
  T* array = reinterpret_cast<T*>(run->sources[source]);
  __builtin_assume(__isGlobal(array));
  return array;
}

// The caller's arrays have no padding, and may start anywhere.
template <int kWidth, class T>
INLINE bool holds_whole_quads(const T* array) {
  return kWidth % 4 == 0 && reinterpret_cast<uint64>(array) % alignof(Quad<T>) == 0;
}

template <class T, int kWidth, class Epilogue>
INLINE void gather(Block block, const Run* run, int rows, BatchOrder order, int source,
                   Epilogue epilogue) {
  const T* data = source_array<const T>(run, source);
  for_each_quad<kWidth>(block, rows, [&](int row, int column) {
    const T* values = data + int64{order[row]} * kWidth + column;
    Quad<Real> quad;
    if (holds_whole_quads<kWidth>(data) && column < kWidth) {
      quad = load_quad(values);
    } else {
      quad = make_quad([&](int i) { return column + i < kWidth ? Real(values[i]) : Real{0}; });
    }
    epilogue(row, column)(quad);
  });
}

template <class Worker, class Input>
INLINE void scatter(Worker worker, const Run* run, int rows, int source, const Input& input) {
  constexpr int kWidth = Input::kWidth;
  Real* results = source_array<Real>(run, source) + run->position * kWidth;
  for_each_quad<kWidth>(worker, rows, [&](auto row, auto column) {
    if (row >= rows) {
      return;
    }
    const Quad<Real> quad = input.load(row, column);
    Real* destination = results + int64{row} * kWidth + column;
    if (holds_whole_quads<kWidth>(results) && column < kWidth) {
      store_quad(destination, quad);
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < kWidth) {
        destination[i] = quad[i];
      }
    }
  });
}
