// The samples and the shuffle, bit for bit as hotloop/_graph/random.py defines them. The preamble
// has their constants from there.
#pragma once

#include "common.cuh"

// Philox4x32-10.
INLINE Vec4<uint32> draw(uint64 seed, uint32 stream, int64 time, uint32 row, uint32 vec4) {
  Vec4<uint32> words{
      {vec4, row, static_cast<uint32>(time), stream << 16 | static_cast<uint32>(time >> 32)}};
  uint32 low_key = seed;
  uint32 high_key = seed >> 32;
#pragma unroll
  for (int round = 0; round < kPhiloxRounds; ++round) {
    words = {
        {__umulhi(words[2], kSecondMultiplier) ^ words[1] ^ low_key, words[2] * kSecondMultiplier,
         __umulhi(words[0], kFirstMultiplier) ^ words[3] ^ high_key, words[0] * kFirstMultiplier}};
    low_key += kLowKeyStep;
    high_key += kHighKeyStep;
  }
  return words;
}

struct SampleWords {
  uint64 seed;
  int64 draws;
  uint32 stream;

  INLINE Vec4<uint32> at(int row, int column) const {
    return draw(seed, stream, draws, row, column / 4);
  }
};

// A kernel's arguments are whole numbers.
INLINE float from_bits(uint32 bits) {
  return __uint_as_float(bits);
}

INLINE double from_bits(uint64 bits) {
  return __longlong_as_double(bits);
}

// These two are read as a `Rows` is.
struct Bernoulli {
  SampleWords words;
  uint32 threshold;
  Real scale;

  INLINE Vec4<Real> load(int row, int column) const {
    const Vec4<uint32> drawn = words.at(row, column);
    return make_vec4([&](int i) { return drawn[i] >= threshold ? scale : Real{0}; });
  }

  INLINE Real first(int row) const { return load(row, 0)[0]; }
};

struct Uniform {
  SampleWords words;

  INLINE Vec4<Real> load(int row, int column) const {
    const Vec4<uint32> drawn = words.at(row, column);
    return make_vec4([&](int i) { return (Real(drawn[i] >> 9) + Real(0.5)) * Real(0x1p-23); });
  }

  INLINE Real first(int row) const { return load(row, 0)[0]; }
};

// Which row of the data set each row of the current batch is.
class BatchOrder {
 public:
  BatchOrder() = default;  // for a job that gathers nothing

  INLINE BatchOrder(const RunState* run, const Counters* counters)
      : position_(run->position),
        rows_(run->dataset_rows),
        shuffles_(kTrains && run->shuffle),  // other kernels are spared the code
        keys_(draw(run->seed, kShuffleStream, counters->epoch, 0, 0)) {}

  INLINE int64 operator[](int row) const {
    uint32 index = position_ + row;
    if (shuffles_) {
      do {
        index = permute(index);
      } while (index >= rows_);
    }
    return index;
  }

 private:
  static INLINE uint32 scramble(uint32 value, uint32 key) {
    const uint32 mixed = (value + key) * kFirstMultiplier;
    return (mixed ^ (mixed >> 15)) * kSecondMultiplier;
  }

  INLINE uint32 permute(uint32 index) const {
    const int low_bits = max(1, (32 - __clz(rows_ - 1)) / 2);
    const uint32 low_mask = (1u << low_bits) - 1;
    const uint32 highs = ((rows_ - 1) >> low_bits) + 1;
    uint32 high = index >> low_bits;
    uint32 low = index & low_mask;
#pragma unroll
    for (int round = 0; round < 4; ++round) {
      low = (low + (scramble(high, keys_[round]) >> (32 - low_bits))) & low_mask;
      high += __umulhi(scramble(low, ~keys_[round]), highs);
      high -= high >= highs ? highs : 0;
    }
    return high << low_bits | low;
  }

  uint32 position_ = 0;
  uint32 rows_ = 0;
  bool shuffles_ = false;
  Vec4<uint32> keys_ = {};
};
