// The loss scale of a training step in float16, as loss_scale.py defines it. Other steps have none.
#pragma once

#include "common.cuh"

#if SCALES_LOSS

// A power of two, so that it rounds nothing.
INLINE Real loss_scale(const RunState* run, const Counters* counters) {
  const int row_bits = 32 - __clz(static_cast<int>(run->rows) - 1);
  const int start = min(kFixedExponent, kRowExponent + row_bits);
  return __int_as_float((127 + start + static_cast<int>(counters->scale_shift)) << 23);
}

INLINE bool was_skipped(const Counters* counters) {
  return counters->scale_streak < 0;
}

// One thread's work, after a step with that squared norm. Returns whether the scale has failed.
INLINE bool adapt_loss_scale(Counters* counters, Real squared_norm) {
  int shift = counters->scale_shift;
  int streak = counters->scale_streak;
  const bool is_finite = squared_norm < infinity<Real>();
  const bool has_failed = !is_finite && shift == kLeastShift;
  if (is_finite) {
    streak = (max(streak, 0) + 1) % kGrowthSteps;
    shift = min(shift + (streak == 0), kMostShift);
  } else {
    streak = has_failed ? -1 : max(min(streak, 0) - 1, -kLongestFall);
    shift = has_failed ? 0 : max(shift - (1 << -streak), kLeastShift);
    ++counters->skipped;
  }
  counters->scale_shift = shift;
  counters->scale_streak = streak;
  return has_failed;
}

#else

INLINE Real loss_scale(const RunState*, const Counters*) {
  return 1;
}

INLINE bool was_skipped(const Counters*) {
  return false;
}

#endif
