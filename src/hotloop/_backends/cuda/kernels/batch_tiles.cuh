// Convolution in tiles along the batch, on box_pipeline.cuh: forward and input gradient.
//
// A warpgroup computes one pixel of 64 images. So each tap is a plain box of the source, and a tap
// outside the image is left out: a fifth of the work on 7x7 pixels. A block runs the tiles that
// batch_tiles.py lists for it, and its producer loads the next one during an epilogue.
#pragma once

#include "box_pipeline.cuh"
#include "staged_tile.cuh"

// A warpgroup's. Both of a block, and those of a cluster, have the same taps inside the image.
struct alignas(16) BatchTile {
  int pixel;  // of the result, which may be pooled
  int first_image;
  int least_image;  // of the cluster's tiles
  uint32 taps;      // a byte for each pixel of the pooling's window: how many lie inside
};

// A cluster's blocks have the same columns, since they share the weights.
template <int kAcross, int kVec4S, int kCluster>
struct BatchTilePlace : PartialSumsPlace<kAcross, kVec4S, kConsumers> {
  INLINE explicit BatchTilePlace(Block block)
      : PartialSumsPlace<kAcross, kVec4S, kConsumers>({block.index / kCluster, 0}) {
    this->part = this->part * kCluster + block.index % kCluster;
  }
};

// The slices of the convolution's pixel at `within` the pooling's window, of side `kSide`.
template <class W, int kSide, int kChunks, bool kForward, class Pipeline>
INLINE void load_pixels(Pipeline& pipeline, const BatchTile (&tiles)[2], int within,
                        int first_column) {
  using Y = typename W::Y;
  using X = typename W::X;
  constexpr int kWidth = X::kPositions / kSide;
  int top[2], left[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    top[side] = Y::origin(tiles[side].pixel / kWidth * kSide + within / kSide);
    left[side] = X::origin(tiles[side].pixel % kWidth * kSide + within % kSide);
  }
#pragma unroll 1
  for (int tap = 0; tap < W::kTaps; ++tap) {
    const int down = Y::shift(tap / X::kKernel);
    const int across = X::shift(tap % X::kKernel);
    if (!Y::has_source(top[0] + down) || !X::has_source(left[0] + across)) {
      continue;
    }
#pragma unroll 1
    for (int depth = 0; depth < kChunks * kBox; depth += kBox) {
      pipeline.load(
          [&](int side) -> Corner {
            const int pixel = W::source_pixel(0, (top[side] + down) / Y::kSpacing,
                                              (left[side] + across) / X::kSpacing);
            return {depth, pixel, tiles[side].first_image};
          },
          [&](int box) -> Corner {
            const int column = first_column + box * kBox;
            return kForward ? Corner{depth, tap, column} : Corner{column, tap, depth};
          });
    }
  }
}

// A warpgroup's 64 rows in shared memory, after the pipeline's stages, and then their choices.
template <class Pipeline>
struct StagedBatchTile {
  static constexpr int kColumns = Pipeline::kColumns;
  static constexpr int kRowBytes = kColumns * sizeof(Half) + 16;
  static constexpr int kWords = kColumns / 64;  // of choices, that a thread has for each row

  using Taps = uint32[2][kWords];

  static INLINE Half* values(int row, int column) {
    return on_chip<Half>(Pipeline::kBytes + (own_warpgroup() * kBox + row) * kRowBytes) + column;
  }

  // One for each lane of a row.
  static INLINE uint32* choices(int row, int word) {
    return on_chip<uint32>(Pipeline::kBytes + 2 * kBox * kRowBytes) +
           ((own_warpgroup() * kBox + row) * kWords + word) * 4;
  }

  // update(words, place, n) may change each 16 columns before they are stored.
  template <class Update>
  static INLINE void store(const float (&sums)[kColumns / 2], Update update) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int n = 0; n < kColumns / 16; ++n) {
      Half* place = values(own_warp() % 4 * 16 + lane % 16, 16 * n + lane / 16 * 8);
      uint32 words[4];
      round_matrices(words, sums, n);
      update(words, place, n);
      store_matrices(place, words);
    }
  }

  static INLINE void store_larger(const float (&sums)[kColumns / 2], Taps& taps, int tap) {
    store(sums, [&](uint32(&words)[4], const Half* place, int n) {
      uint32 largest[4];
      load_matrices(largest, place);
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        keep_larger_pair(largest[w], taps[w % 2][n / 4], words[w], tap, (2 * n + w / 2) % 8 * 2);
        words[w] = largest[w];
      }
    });
  }

  static INLINE void store_taps(const Taps& taps) {
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      const int row = own_warp() % 4 * 16 + i % 2 * 8 + lane_row();
      choices(row, i / 2)[lane_column()] = taps[i % 2][i / 2];
    }
  }

  static INLINE Vec4<int> load_taps(int row, int column) {
    const uint2* pairs = reinterpret_cast<const uint2*>(choices(row, column / 64));
    return taps_of_pairs(pairs[column / 4 % 2], column / 8 % 8 * 2);
  }
};

// `tiles` is [iterations + 1][parts][2]. With a `kSide` of 2, the epilogue gets the largest of each
// 2x2 pixels, and `choices`, unless it is nullptr, which one that was.
template <class Pipeline, bool kStartsEarly, class W, int kSide, int kChunks, bool kForward,
          int kTogether, class Place, class Choices, class Prefetch, class Epilogue>
INLINE void convolve_batch_tiles(Place place, int rows, const BatchTile* tiles, int iterations,
                                 int parts, const TensorMap* source, const TensorMap* weight,
                                 Choices choices, Prefetch prefetch, Epilogue epilogue) {
  using Staged = StagedBatchTile<Pipeline>;
  constexpr int kPixels = W::Y::kPositions / kSide * (W::X::kPositions / kSide);
  tiles += 2 * place.part + own_warpgroup() % 2;
  BatchTile next = *tiles;
  Pipeline pipeline(source, weight);
  if constexpr (kStartsEarly) {
    follow_previous_kernel();
  }
  if (Pipeline::is_producer()) {
#pragma unroll 1
    for (; iterations > 0; --iterations, tiles += 2 * parts) {
      const BatchTile both[2] = {tiles[0], tiles[1]};
#pragma unroll 1
      for (int within = 0; within < kSide * kSide && both[0].least_image < rows; ++within) {
        load_pixels<W, kSide, kChunks, kForward>(pipeline, both, within, place.first_column);
      }
    }
  }
#pragma unroll 1
  for (iterations = Pipeline::is_consumer() ? iterations : 0; iterations > 0; --iterations) {
    const BatchTile tile = next;
    next = *(tiles += 2 * parts);
    if (tile.least_image >= rows) {
      continue;
    }
    const auto row_of = [&](int index) {
      const int image = tile.first_image + index;
      return image < rows ? image * kPixels + tile.pixel : -1;
    };
    prefetch_rows<kBox>(place, row_of, prefetch);
    typename Staged::Taps taps = {};
#pragma unroll 1
    for (int within = 0; within < kSide * kSide; ++within) {
      float sums[Pipeline::kColumns / 2] = {};
      pipeline.template multiply<false, !kForward>(sums,
                                                   uint8(tile.taps >> (8 * within)) * kChunks);
      if (within == 0) {
        sync_warpgroup();  // the epilogue before has read its tile
        Staged::store(sums, [](auto&&...) {});
      } else {
        Staged::store_larger(sums, taps, within);
      }
    }
    if constexpr (kSide > 1) {
      Staged::store_taps(taps);
    }
    sync_warpgroup();
    const int column = Place::Grid::across() * 4;
    const auto total = [&](int index) {
      store_choices(choices, row_of(index), place.column(), Staged::load_taps(index, column));
      return load_vec4(Staged::values(index, column));
    };
    finish_rows<kBox, kTogether>(WarpgroupPlace<Place>{place}, total, row_of, epilogue);
  }
  pipeline.close();
}
