// Hopper's tensor memory accelerator (TMA), and the barriers in shared memory that it signals.
#pragma once

#include "ptx.cuh"

// The driver's description of an array of three axes, as tensor_maps.py encodes it.
struct alignas(64) TensorMap {
  uint64 opaque[16];
};

// A block needs this before it uses a map that the host has copied to global memory.
INLINE void acquire_tensor_map(const TensorMap* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(map) : "memory");
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// An mbarrier. A phase ends once so many have arrived and all the expected bytes have landed.
struct Barrier {
  uint32 address;

  INLINE void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  INLINE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  INLINE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  INLINE void arrive_in_block_of_cluster(uint32 rank) const {
    asm volatile(
        "{.reg .b32 other; mapa.shared::cluster.u32 other, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [other];}" ::"r"(address),
        "r"(rank)
        : "memory");
  }

  // Until the phase of that parity has ended. The one before the first counts as ended.
  INLINE void wait(uint32 parity) const {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again;}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Where a box starts. What lies outside the array, on either side, is read as zeros.
struct Corner {
  int column;
  int pixel;  // or a weight's tap
  int row;
};

// To the same place and barrier in each of the cluster's first `kBlocks` blocks, or only this one.
template <int kBlocks = 1>
INLINE void start_box(uint32 destination, const TensorMap* map, Corner corner, Barrier landed) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(destination),
        "l"(map), "r"(corner.column), "r"(corner.pixel), "r"(corner.row), "r"(landed.address)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(destination),
        "l"(map), "r"(corner.column), "r"(corner.pixel), "r"(corner.row), "r"(landed.address),
        "h"(uint16((1 << kBlocks) - 1))
        : "memory");
  }
}
