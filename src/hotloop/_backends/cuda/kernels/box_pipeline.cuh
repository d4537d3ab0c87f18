// A matmul in half precision whose operands the TMA copies, in boxes of 64 by 64.
//
// One thread of an extra warp, the producer, fills a ring of stages. A stage has a box of the left
// operand for each of two warpgroups, and `kBoxes` of the right one, which they share. The blocks
// of a cluster share those too, and each copies its part to all.
#pragma once

#include "common.cuh"
#include "tma.cuh"
#include "warpgroup.cuh"

constexpr int kBox = 64;
constexpr int kBoxBytes = kBox * kSlotBytes;
constexpr int kConsumers = 2 * kWarpgroup;

template <int kBoxes_, int kStages, int kCluster_>
class BoxPipeline {
  static constexpr int kStageBytes = (2 + kBoxes_) * kBoxBytes;
  static constexpr int kBarrierBytes = 128;

 public:
  static constexpr int kBoxes = kBoxes_;
  static constexpr int kCluster = kCluster_;
  static constexpr int kColumns = kBoxes * kBox;
  static constexpr int kBytes = kStages * kStageBytes + kBarrierBytes;

  static INLINE bool is_producer() { return threadIdx.x == kConsumers; }
  static INLINE bool is_consumer() { return threadIdx.x < kConsumers; }

  // The whole block takes part. It reads nothing that an earlier kernel writes.
  INLINE BoxPipeline(const TensorMap* left, const TensorMap* right) : left_(left), right_(right) {
    if (is_producer()) {
      acquire_tensor_map(left);
      acquire_tensor_map(right);
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        full(stage).initialize(1);
        empty(stage).initialize(kCluster * kConsumers / kWarp);
      }
      publish_barriers();
    }
    publish_to_warpgroups();
    if constexpr (kCluster > 1) {
      sync_cluster();
    } else {
      __syncthreads();
    }
  }

  // The producer's, for each slice. left(warpgroup) and right(box) give corners.
  template <class Left, class Right>
  INLINE void load(Left left, Right right) {
    empty(stage_).wait(parity_ ^ 1);
    full(stage_).arrive_expecting(kStageBytes);
    const uint32 first = shared_address(shared_memory) + stage_ * kStageBytes;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      start_box(first + side * kBoxBytes, left_, left(side), full(stage_));
    }
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      if (kCluster == 1 || box % kCluster == rank_in_cluster()) {
        start_box<kCluster>(first + (2 + box) * kBoxBytes, right_, right(box), full(stage_));
      }
    }
    advance();
  }

  // The consumers', over at least one slice. A transposed operand's depth goes down its boxes.
  template <bool kTransposedLeft, bool kTransposedRight>
  INLINE void multiply(float (&sums)[kColumns / 2], int slices) {
    const auto step = [](bool is_transposed) {
      return is_transposed ? kStepBytes / sizeof(Half) * kSlotBytes : kStepBytes;
    };
    int previous = -1;
#pragma unroll 1
    do {
      full(stage_).wait(parity_);
      const uint64 first =
          describe_slots(on_chip<char>(stage_ * kStageBytes), 8 * kSlotBytes, kBoxBytes);
      const uint64 left = moved(first, own_warpgroup() * kBoxBytes);
      wgmma_fence();
#pragma unroll
      for (int n = 0; n < kSlotBytes / kStepBytes; ++n) {
        start_shared_wgmma<kTransposedLeft, kTransposedRight>(
            sums, moved(left, n * step(kTransposedLeft)),
            moved(first, 2 * kBoxBytes + n * step(kTransposedRight)));
      }
      wgmma_commit();
      wgmma_wait<1>();
      release(previous);
      previous = stage_;
      advance();
    } while (--slices > 0);
    wgmma_wait<0>();
    pin(sums);
    release(previous);
  }

  // The whole block takes part. Its barriers must last while another block may still signal them.
  INLINE void close() {
    for (int n = 0; n < kStages && kCluster > 1 && is_producer(); ++n, advance()) {
      empty(stage_).wait(parity_ ^ 1);
    }
    __syncwarp();
  }

 private:
  static INLINE Barrier full(int stage) {
    return {shared_address(shared_memory) + kStages * kStageBytes + 8 * stage};
  }

  static INLINE Barrier empty(int stage) { return full(kStages + stage); }

  static INLINE void release(int stage) {
    if (const int lane = threadIdx.x % kWarp; stage >= 0 && lane < kCluster) {
      kCluster > 1 ? empty(stage).arrive_in_block_of_cluster(lane) : empty(stage).arrive();
    }
  }

  INLINE void advance() {
    if (++stage_ == kStages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  const TensorMap* left_;
  const TensorMap* right_;
  int stage_ = 0;
  uint32 parity_ = 0;
};
