// Hopper's own instructions (sm_90a): products by a warpgroup of four warps.
#pragma once

#include "ptx.cuh"

// Before the barrier after which a warpgroup's product reads what this thread has stored.
INLINE void publish_to_warpgroups() {
  if constexpr (kHasWarpgroups) {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
}

// An operand in shared memory, without a swizzle: pieces of 8 by 8 values, so many bytes apart
// along the result's columns and along the depth. Adding 1 to it moves it by 16 bytes.
INLINE uint64 describe_operand(const void* corner, int column_bytes, int depth_bytes) {
  return shared_address(corner) % (1 << 18) / 16 | uint64(depth_bytes / 16) << 16 |
         uint64(column_bytes / 16) << 32;
}

// The products run while the warps go on, so the compiler must not move the registers' other uses
// in between `open_warpgroup_products` and `finish_warpgroup_products`.
INLINE void pin(float (&values)[4]) {
  asm volatile("" : "+f"(values[0]), "+f"(values[1]), "+f"(values[2]), "+f"(values[3]));
}

INLINE void pin(uint32 (&words)[4]) {
  asm volatile("" : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]));
}

INLINE void open_warpgroup_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

INLINE void finish_warpgroup_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

template <int kCount>
struct Columns {};

#define EIGHT_SUMS(i)                                                                        \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), \
      "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define OPERANDS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulates}), "n"(int{kTransposed})

// sums[64, n] = a[64, 16] * b[16, n], plus the old sums if it `accumulates`. Each warp has 16 rows
// of a and of the sums, laid out as for `multiply_bfloat16`.
template <bool kTransposed>
INLINE void start_warpgroup_product(Columns<16>, float* sums, const uint32 (&a)[4], uint64 b,
                                    bool accumulates) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %13, 0;"
      "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7}, "
      "{%8, %9, %10, %11}, %12, p, 1, 1, %14;}"
      : EIGHT_SUMS(0)
      : OPERANDS);
}

template <bool kTransposed>
INLINE void start_warpgroup_product(Columns<32>, float* sums, const uint32 (&a)[4], uint64 b,
                                    bool accumulates) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %21, 0;"
      "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
      "{%16, %17, %18, %19}, %20, p, 1, 1, %22;}"
      : EIGHT_SUMS(0), EIGHT_SUMS(8)
      : OPERANDS);
}

template <bool kTransposed>
INLINE void start_warpgroup_product(Columns<64>, float* sums, const uint32 (&a)[4], uint64 b,
                                    bool accumulates) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %37, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
      "{%32, %33, %34, %35}, %36, p, 1, 1, %38;}"
      : EIGHT_SUMS(0), EIGHT_SUMS(8), EIGHT_SUMS(16), EIGHT_SUMS(24)
      : OPERANDS);
}

#undef EIGHT_SUMS
#undef OPERANDS
