// The masks and the shuffle, bit for bit as hotloop/_graph/random.py defines them.
#pragma once

#include "common.cuh"

constexpr uint32 kFirstMultiplier = 0xD2511F53;
constexpr uint32 kSecondMultiplier = 0xCD9E8D57;
constexpr uint32 kShuffleStream = 0xFFFF;
constexpr uint32 kAugmentStream = 0xFFFE;
constexpr uint32 kMatrixStream = 0xFFFD;

// Philox4x32-10.
INLINE Vec4<uint32> draw(uint64 seed, uint32 stream, int64 time, uint32 row, uint32 vec4) {
  Vec4<uint32> words{
      {vec4, row, static_cast<uint32>(time), stream << 16 | static_cast<uint32>(time >> 32)}};
  uint32 low_key = seed;
  uint32 high_key = seed >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    words = {
        {__umulhi(words[2], kSecondMultiplier) ^ words[1] ^ low_key, words[2] * kSecondMultiplier,
         __umulhi(words[0], kFirstMultiplier) ^ words[3] ^ high_key, words[0] * kFirstMultiplier}};
    low_key += 0x9E3779B9;
    high_key += 0xBB67AE85;
  }
  return words;
}

struct Mask {
  uint64 seed;
  int64 draws;
  uint32 stream;
  uint32 threshold;

  INLINE Vec4<Real> load(int row, int column) const {
    const Vec4<uint32> words = draw(seed, stream, draws, row, column / 4);
    return make_vec4([&](int i) { return static_cast<Real>(words[i] >= threshold); });
  }
};

// Which row of the data set each row of the current batch is.
class BatchOrder {
 public:
  BatchOrder() = default;  // for a job that gathers nothing

  INLINE BatchOrder(const Run* run, const Counters* counters)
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
