// Sums over the pixels of each image. A block takes some columns of one of an image's `kParts`.
#pragma once

#include "row_loop.cuh"

// terms(image, column) loads what all its pixels share, and (row) gives that pixel's `kResults`
// vec4s. store(row, column, sums) has a row for each part of each image.
template <int kPixels, int kParts, int kResults, class Place, class Terms, class Store>
INLINE void sum_pixels(Block block, int images, Terms terms, Store store) {
  using Grid = typename Place::Grid;
  constexpr int kStep = kParts * Grid::kDown;
  constexpr int kTogether = kPixels < 8 * kStep ? divide_up(kPixels, kStep) : 8;
  const Place place(block);
  const int image = place.part / kParts;
  if (image >= images) {
    return;
  }
  Sums sums[kResults];
  if (place.has_column()) {
    const auto terms_at = terms(image, place.column());
#pragma unroll 1
    for (int first = place.part % kParts * Grid::kDown + Grid::down(); first < kPixels;
         first += kTogether * kStep) {
      together<kTogether>([&](int n) {
        const int pixel = first + n * kStep;
        return [&, pixel, finish = terms_at(image * kPixels + min(pixel, kPixels - 1))] {
          const Vec4s<kResults> own = finish();
#pragma unroll
          for (int result = 0; result < kResults; ++result) {
            sums[result].add(pixel < kPixels ? own.values[result] : Vec4<Real>{});
          }
        };
      });
    }
  }
  Vec4s<kResults> totals;
#pragma unroll
  for (int result = 0; result < kResults; ++result) {
    totals.values[result] = merge_down<Grid>(sums[result]).sums;
  }
  if (Grid::down() == 0 && place.has_column()) {
    store(place.part, place.column(), totals);
  }
}
