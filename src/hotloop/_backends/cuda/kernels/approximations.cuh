// Functions for the formulas between two matmuls in tf32 or half precision. They keep NaN.
//
// The relative errors are 6e-5 at most, but for an absolute one of about 1e-6 * |x| in sin and
// cos, and of 4e-7 in log near 1. Of tanh, and so erf, PTX promises only tf32's own 2^-11.
#pragma once

#include "ptx.cuh"

// Below this, the start of a series beats the hardware's function.
constexpr float kSeriesBound = 0x1p-7f;

INLINE float exp_approx(float x) {
  return exp2_approx(x * 1.44269504f);
}

INLINE float log_approx(float x) {
  return log2_approx(x) * 0.693147181f;
}

INLINE float expm1_approx(float x) {
  return fabs(x) < kSeriesBound ? x + 0.5f * x * x : exp_approx(x) - 1;
}

INLINE float log1p_approx(float x) {
  return fabs(x) < kSeriesBound ? x - 0.5f * x * x : log_approx(1 + x);
}

INLINE float sin_approx(float x) {
  return fabs(x) < kSeriesBound ? x : coarse_sin(x);
}

// A minimax fit. From 4 on it is 1, and the polynomial would turn back.
INLINE float erf_approx(float x) {
  const float square = fminf(x * x, 16);
  return tanh_approx(x * (1.12831366f + square * (0.103642449f - square * 0.00161613955f)));
}
