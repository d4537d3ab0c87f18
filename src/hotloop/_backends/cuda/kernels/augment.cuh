// Images from a data set in PyTorch's order, as `augmented` and `viewed` in
// hotloop/_graph/random.py define them.
#pragma once

#include "random.cuh"
#include "row_loop.cuh"

// Where pixel `index` of a resized crop lies along one axis: between two of the image's.
template <int kSize>
struct Between {
  INLINE Between(uint32 word, uint32 step, uint32 index) {
    using Wide = unsigned long long;
    const Wide start = Wide(word >> 16) * (kSize - 1) * (kWholePixel - step) >> 16;
    const Wide place = start + Wide(index) * step;
    low = place >> 16;
    high = min(low + 1, uint32(kSize - 1));
    fraction = Real(uint32(place) >> 8 & 255) / 256;
  }

  INLINE Real blend(Real first, Real second) const {
    return first * (1 - fraction) + second * fraction;
  }

  uint32 low, high;
  Real fraction;
};

// read(y, x) gives a value of the whole image.
template <int kDown, int kAcross, class Read>
INLINE Real resized_pixel(uint32 top, uint32 left, uint32 size, uint32 y, uint32 x, Read read) {
  const uint32 side = kLeastSide + ((size >> 16) * (kWholePixel - kLeastSide) >> 16);
  const uint32 skew = ((size & 0xFFFF) * side >> 18) - (side >> 3);
  const Between<kDown> down(top, min(side + skew, uint32(kWholePixel)), y);
  const Between<kAcross> across(left, min(side - skew, uint32(kWholePixel)), x);
  const auto in_row = [&](uint32 row) {
    return across.blend(read(row, across.low), read(row, across.high));
  };
  return down.blend(in_row(down.low), in_row(down.high));
}

template <int kSize>
INLINE int reflected(int index) {
  return min(abs(index), 2 * (kSize - 1) - abs(index));
}

// All that is drawn for one image of the batch.
struct ImageView {
  uint32 image;     // in the data set
  int is_flipped;   // after the crop
  int is_mirrored;  // before it
  int top, left;    // the shift, or a resized crop's random words
  uint32 size;
  Real brightness, contrast;  // from -1 to 1

  // The compiler drops the fields that nothing reads.
  INLINE ImageView of_lane(int lane) const {
    const auto get = [&](auto value) { return __shfl_sync(kAllLanes, value, lane); };
    return {get(image), get(is_flipped), get(is_mirrored), get(top),
            get(left),  get(size),       get(brightness),  get(contrast)};
  }
};

enum class Flip { kNone, kRandom, kAlternating };
enum class Crop { kNone, kZeros, kReflected, kResized };

// The views of a training batch.
template <Crop kCrop, int kMargin>
INLINE auto drawn_views(const RunState* run, const Counters* counters) {
  return [order = BatchOrder(run, counters), seed = run->seed, draws = counters->draws,
          epoch = counters->epoch](int row) {
    const Vec4<uint32> words = draw(seed, kAugmentStream, draws, row, 0);
    const Vec4<uint32> colours = draw(seed, kAugmentStream, draws, row, 1);
    const uint32 image = order[row];
    const auto corner = [](uint32 word) {
      return int(kCrop == Crop::kResized ? word : __umulhi(word, 2 * kMargin + 1) - kMargin);
    };
    const auto centred = [](uint32 word) {
      return (Real(word >> 9) + Real(0.5)) * Real(0x1p-22) - 1;
    };
    const int is_mirrored = (draw(seed, kMirrorStream, 0, image, 0)[0] >> 31 ^ epoch) & 1;
    return ImageView{
        image,    int(words[0] >> 31), is_mirrored,        corner(words[1]), corner(words[2]),
        words[3], centred(colours[0]), centred(colours[1])};
  };
}

// Those that the host has listed.
INLINE auto listed_views(const RunState* run, int source) {
  return [views = source_array<const int>(run, source) + 4 * run->position](int row) {
    const int* view = views + 4 * row;
    return ImageView{uint32(view[0]), view[3], 0, view[1], view[2]};
  };
}

// `colours` has a row of centres, one of the largest offsets, and one of the largest gains.
template <int kDown, int kAcross, Flip kFlip, Crop kCrop, bool kJitters, class Source>
struct Images {
  static constexpr int kPixels = kDown * kAcross;
  static constexpr int kChannels = Source::kWidth / kPixels;

  Source source;
  Rows<Real, kChannels> colours;

  // A function of a view and a pixel, for one vec4 of channels.
  INLINE auto channels(int column) const {
    Vec4<Real> centres{}, offsets{}, gains{};
    if constexpr (kJitters) {
      centres = colours.load(0, column);
      offsets = colours.load(1, column);
      gains = colours.load(2, column);
    }
    return [=, source = source](const ImageView& view, uint32 pixel) {
      int y = pixel / kAcross;
      int x = pixel % kAcross;
      x = kFlip == Flip::kRandom && view.is_flipped ? kAcross - 1 - x : x;
      if constexpr (kCrop == Crop::kZeros) {
        y += view.top;
        x += view.left;
      } else if constexpr (kCrop == Crop::kReflected) {
        y = reflected<kDown>(y + view.top);
        x = reflected<kAcross>(x + view.left);
      }
      const bool is_inside = kCrop != Crop::kZeros || (uint32(y) < kDown && uint32(x) < kAcross);
      const auto* image = source.row(view.image) + column * kPixels;
      return make_vec4([&](int i) {
        const auto read = [&](int row, int across) {
          const bool is_mirrored = kFlip == Flip::kAlternating && view.is_mirrored;
          return Real(
              image[i * kPixels + row * kAcross + (is_mirrored ? kAcross - 1 - across : across)]);
        };
        Real value = 0;
        if (column + i < kChannels && is_inside) {
          if constexpr (kCrop == Crop::kResized) {
            value = resized_pixel<kDown, kAcross>(view.top, view.left, view.size, y, x, read);
          } else {
            value = read(y, x);
          }
        }
        if (kJitters && i < kChannels) {
          const Real distance = value - centres[i] + view.brightness * offsets[i];
          value = distance * (1 + view.contrast * gains[i]) + centres[i];
        }
        return value;
      });
    };
  }
};

template <int kDown, int kAcross, Flip kFlip, Crop kCrop, bool kJitters, class Source>
INLINE auto images_in(Source source, Real* colours) {
  return Images<kDown, kAcross, kFlip, kCrop, kJitters, Source>{source, {colours}};
}

// A producer that draws the view anew for each pixel: for tiny images, and with partial sums.
template <class Data, class Views>
INLINE auto gather_pixels(Data images, Views view_of) {
  return [=](int column) {
    return [=, read = images.channels(column)](uint32 row) {
      return [vec4 = read(view_of(row / Data::kPixels), row % Data::kPixels)] { return vec4; };
    };
  };
}

// A block takes tiles of one image each, with `kTogether` pixels for each of its threads. A lane
// draws the view for one of the block's next 32 tiles.
//
// With up to four channels, every second thread only stores padding. So it loads half of its
// neighbour's pixels.
template <int kTogether, class Place, class Data, class Views, class Epilogue>
INLINE void gather_images(Block block, Place place, int rows, Data images, Views view_of,
                          Epilogue epilogue) {
  constexpr int kDown = Place::Grid::kDown;
  constexpr uint32 kTiles = divide_up(Data::kPixels, kTogether * kDown);  // of an image
  constexpr int kSharers = Data::kChannels <= 4 ? 2 : 1;
  constexpr bool kIsWhole = kSharers == 2 && Data::kPixels % (kTogether * kDown) == 0;
  static_assert(kTogether % 2 == 0 && (kSharers == 1 || Place::Grid::kAcross == 2));
  // Threads without a column stay, since whole warps shuffle.
  const bool has_column = kSharers == 2 || place.has_column();
  const int column = has_column ? place.column() : 0;
  const int sharer = threadIdx.x % kSharers;
  const auto read = images.channels(kSharers == 2 ? 0 : column);
  const auto begin = epilogue(column);
  const uint32 step = block.count / Place::kBlocksAcross;
  ImageView drawn{};
#pragma unroll 1
  for (uint32 tile = place.part, lane = 0; tile < rows * kTiles; tile += step, ++lane) {
    if (lane % kWarp == 0) {
      drawn = view_of(min((tile + threadIdx.x % kWarp * step) / kTiles, rows - 1));
    }
    const ImageView view = drawn.of_lane(lane % kWarp);
    const uint32 first = tile % kTiles * (kTogether * kDown) + Place::Grid::down();
    Vec4<Real> loaded[kTogether / kSharers];
#pragma unroll
    for (int n = 0; n < kTogether / kSharers; ++n) {
      const uint32 pixel = first + (n * kSharers + sharer) * kDown;
      loaded[n] = read(view, kIsWhole ? pixel : min(pixel, Data::kPixels - 1));
    }
#pragma unroll
    for (int n = 0; n < kTogether; ++n) {
      const Vec4<Real> vec4 = make_vec4([&](int i) {
        const Real own = loaded[n / kSharers][i];
        return n % kSharers == 1 && i < Data::kChannels ? __shfl_xor_sync(kAllLanes, own, 1) : own;
      });
      // A store makes the padding zeros, whatever it is given.
      const uint32 pixel = first + n * kDown;
      if (kIsWhole || (has_column && pixel < Data::kPixels)) {
        begin(tile / kTiles * Data::kPixels + pixel)(vec4);
      }
    }
  }
}
