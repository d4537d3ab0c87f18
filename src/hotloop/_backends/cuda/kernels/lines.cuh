// Jobs in which a thread keeps one quad of columns and goes down the lines: a line is a pixel of an
// image, or a row of a flat tensor. So its vectors stay in registers, and so do its tallies.
//
// Their epilogue is a generated function that works in three calls: epilogue(column) loads the
// vectors, (line) starts to load the other inputs, and (quad) applies the formulas and stores.
// A producer is alike: producer(column)(line) starts its loads, and () gives the quad.
#pragma once

#include "common.cuh"
#include "pointwise.cuh"
#include "random.cuh"
#include "tally.cuh"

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
INLINE void for_each_line(Block block, Place place, int lines, Producer producer,
                          Epilogue epilogue) {
  if (!place.has_column()) {
    return;
  }
  constexpr int kDown = Place::Grid::kDown;
  const auto produce = producer(place.column());
  const auto begin = epilogue(place.column());
  const int step = block.count / Place::kBlocksAcross * (kTogether * kDown);
#pragma unroll 1
  for (int first = place.part * (kTogether * kDown) + Place::Grid::down(); first < lines;
       first += step) {
    together<kTogether>([&](int n) {
      const int line = first + n * kDown;
      const auto finish = begin(min(line, lines - 1));
      const auto produced = produce(min(line, lines - 1));
      return [=] {
        if (line < lines) {
          finish(produced());
        }
      };
    });
  }
}

// Hands a block's tile of `kLines` lines to the epilogue. total(index) gives this thread's quad of
// one of them, and line_of(index) its line, which is negative if it has none.
template <int kLines, int kMostTogether = 8, class Place, class Total, class LineOf, class Epilogue>
INLINE void finish_lines(Place place, Total total, LineOf line_of, Epilogue epilogue) {
  if (!place.has_column()) {
    return;
  }
  constexpr int kDown = Place::Grid::kDown;
  constexpr int kTogether =
      kLines >= kMostTogether * kDown ? kMostTogether : divide_up(kLines, kDown);
  const auto begin = epilogue(place.column());
#pragma unroll 1
  for (int first = 0; first < kLines; first += kTogether * kDown) {
    together<kTogether>([&](int n) {
      const int index = first + n * kDown + Place::Grid::down();
      const int line = kLines % kDown == 0 || index < kLines ? line_of(index) : -1;
      const auto finish = begin(max(line, 0));
      return [=] {
        if (line >= 0) {
          finish(total(index));
        }
      };
    });
  }
}

// A producer from value(line, column), which gives a quad.
template <class Value>
INLINE auto producing(Value value) {
  return [=](int column) {
    return [=](int line) { return [quad = value(line, column)] { return quad; }; };
  };
}

template <class Input>
INLINE auto loading(Input input) {
  return producing([=](int line, int column) { return input.load(line, column); });
}

template <int kPixels, class Line>
INLINE auto line_to_image(Line input) {
  return producing([=](uint32 line, int column) {
    return make_quad([&](int i) {
      const int index = (column + i) * kPixels + line % kPixels;
      return index < Line::kWidth ? input.value(line / kPixels, index) : 0;
    });
  });
}

template <int kPixels, class Image>
INLINE auto image_to_line(Image input) {
  return producing([=](int row, uint32 column) {
    return make_quad([&](int i) {
      const int channel = (column + i) / kPixels;
      const int line = row * kPixels + (column + i) % kPixels;
      return channel < Image::kWidth ? input.value(line, channel) : 0;
    });
  });
}

// From a data set in PyTorch's order, as `augmented` in hotloop/_graph/random.py defines it.
template <int kDown, int kAcross, bool kFlips, int kMargin, class Source>
INLINE auto gather_images(const Run* run, const Counters* counters, Source source) {
  constexpr int kPixels = kDown * kAcross;
  return producing([source, order = BatchOrder(run, counters), seed = run->seed,
                    draws = counters->draws](uint32 line, int column) {
    const int row = line / kPixels;
    const Quad<uint32> words = draw(seed, kAugmentStream, draws, row, 0);
    uint32 y = line / kAcross % kDown;
    uint32 x = line % kAcross;
    x = kFlips && words[0] >> 31 ? kAcross - 1 - x : x;
    if constexpr (kMargin > 0) {
      y += __umulhi(words[1], 2 * kMargin + 1) - kMargin;
      x += __umulhi(words[2], 2 * kMargin + 1) - kMargin;
    }
    const auto* image = source.row(order[row]);
    return make_quad([&](int i) {
      const bool is_inside = column + i < Source::kWidth / kPixels && y < kDown && x < kAcross;
      return is_inside ? Real(image[(column + i) * kPixels + y * kAcross + x]) : 0;
    });
  });
}
