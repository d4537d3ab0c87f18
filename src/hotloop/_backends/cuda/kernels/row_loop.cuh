// Jobs in which a thread keeps one vec4 of columns and loops over the rows of the stored matrix
// (of an image, its pixels). So its vectors stay in registers, and so do its partial sums.
//
// Their epilogue is a generated function that works in three calls: epilogue(column) loads the
// vectors, (row) starts to load the other inputs, and (vec4) applies the formulas and stores.
// A producer is alike: producer(column)(row) starts its loads, and () gives the vec4.
#pragma once

#include "common.cuh"
#include "partial_sums.cuh"
#include "pointwise.cuh"
#include "random.cuh"

// Calls begin(n) for each n < kCount, and then what they returned: all their loads overlap.
template <int kCount, class Begin>
INLINE void together(Begin begin) {
  if constexpr (kCount > 0) {
    const auto finish = begin(kCount - 1);
    together<kCount - 1>(begin);
    finish();
  }
}

template <int kTogether, class Place, class Producer, class Epilogue>
INLINE void loop_over_rows(Block block, Place place, int rows, Producer producer,
                           Epilogue epilogue) {
  if (!place.has_column()) {
    return;
  }
  constexpr int kDown = Place::Grid::kDown;
  const auto produce = producer(place.column());
  const auto begin = epilogue(place.column());
  const int step = block.count / Place::kBlocksAcross * (kTogether * kDown);
#pragma unroll 1
  for (int first = place.part * (kTogether * kDown) + Place::Grid::down(); first < rows;
       first += step) {
    together<kTogether>([&](int n) {
      const int row = first + n * kDown;
      const auto finish = begin(min(row, rows - 1));
      const auto produced = produce(min(row, rows - 1));
      return [=] {
        if (row < rows) {
          finish(produced());
        }
      };
    });
  }
}

// Hands a block's tile of `kRows` rows to the epilogue. total(index) gives this thread's vec4 of
// one of them, and row_of(index) its row in the output, which is negative if it has none.
template <int kRows, int kMostTogether = 8, class Place, class Total, class RowOf, class Epilogue>
INLINE void finish_rows(Place place, Total total, RowOf row_of, Epilogue epilogue) {
  if (!place.has_column()) {
    return;
  }
  constexpr int kDown = Place::Grid::kDown;
  constexpr int kTogether =
      kRows >= kMostTogether * kDown ? kMostTogether : divide_up(kRows, kDown);
  const auto begin = epilogue(place.column());
#pragma unroll 1
  for (int first = 0; first < kRows; first += kTogether * kDown) {
    together<kTogether>([&](int n) {
      const int index = first + n * kDown + Place::Grid::down();
      const int row = kRows % kDown == 0 || index < kRows ? row_of(index) : -1;
      const auto finish = begin(max(row, 0));
      return [=] {
        if (row >= 0) {
          finish(total(index));
        }
      };
    });
  }
}

// A producer from value(row, column), which gives a vec4.
template <class Value>
INLINE auto producing(Value value) {
  return [=](int column) {
    return [=](int row) { return [vec4 = value(row, column)] { return vec4; }; };
  };
}

// For a map, which loads all its inputs itself.
INLINE auto nothing() {
  return producing([](int, int) { return Vec4<Real>{}; });
}

template <int kTogether, class Place, class Input>
INLINE void partial_maxima(Block block, int rows, Input input, Maxima* parts) {
  const Place place(block);
  Maxima own;
  loop_over_rows<kTogether>(
      block, place, rows, producing([=](int row, int column) { return input.load(row, column); }),
      [&](int) { return [&](int) { return [&](const Vec4<Real>& vec4) { own.add(vec4); }; }; });
  place.publish(own, parts);
}

template <class Place, class Output>
INLINE void merge_maxima(Block block, const Maxima* parts, int count, Output output) {
  const Place place(block);
  const Maxima all = merge_down<typename Place::Grid>(collect(place, parts, count));
  if (Place::Grid::down() == 0 && place.has_column()) {
    output.store(0, place.column(), all.maxima);
  }
}

template <int kPixels, class Flat>
INLINE auto flat_to_image(Flat input) {
  return producing([=](uint32 row, int column) {
    return make_vec4([&](int i) {
      const int index = (column + i) * kPixels + row % kPixels;
      return index < Flat::kWidth ? input.value(row / kPixels, index) : 0;
    });
  });
}

template <int kPixels, class Image>
INLINE auto image_to_flat(Image input) {
  return producing([=](int sample, uint32 column) {
    return make_vec4([&](int i) {
      const int channel = (column + i) / kPixels;
      const int row = sample * kPixels + (column + i) % kPixels;
      return channel < Image::kWidth ? input.value(row, channel) : 0;
    });
  });
}
