// The start and the end of a step: binding a batch, counting its totals, and moving to the next.
#pragma once

#include "common.cuh"
#include "rowwise.cuh"
#include "update.cuh"

// Binds a program to one batch, from a kernel's arguments: that needs no copy from the host.
//
// It also stands between another library's kernels and a first job that loads its weights early.
template <class... Addresses>
INLINE void begin_batch(int64 record, int64 rows, Addresses... sources) {
  if (threadIdx.x == 0) {
    Run* run = reinterpret_cast<Run*>(record);
    run->rows = run->batch_size = run->dataset_rows = rows;
    int source = 0;
    ((run->sources[source++] = sources), ...);
  }
}

// Moves copies of the two records to the next batch.
template <bool kCountsDraws>
INLINE void move_on(RunState& run, Counters& counters) {
  counters.step += kTrains;
  counters.draws += kCountsDraws;
  run.position += run.rows;
  if (run.position == run.dataset_rows) {
    run.position = 0;
    counters.epoch += run.shuffle;
  }
  run.rows = min(run.batch_size, run.dataset_rows - run.position);
}

// Calls work(run, counters, rows) with the records as they will be in the next training step.
template <class Work>
INLINE void for_next_batch(const RunState* run, const Counters* counters, Work work) {
  RunState next_run = *run;
  Counters next_counters = *counters;
  move_on<true>(next_run, next_counters);
  work(&next_run, &next_counters, static_cast<int>(next_run.rows));
}

// One thread's work. `now` and `time` are copies of the two records, which have moved on.
INLINE void store_position(RunState* run, Counters* counters, const RunState& now, Counters time) {
  run->steps = now.steps + 1;
  run->position = now.position;
  run->rows = now.rows;
  run->passes = now.passes + (now.position == 0);
  *counters = time;
}

// `total` includes the batch that `now` has moved on from. `now.passes` does not count it yet.
INLINE void store_total(double* totals, double* history, const RunState& now, int slot,
                        double total) {
  if (now.position == 0) {
    history[now.passes % kHistoryLength * kTotals + slot] = total;
  }
  totals[slot] = now.position == 0 ? 0 : total;
}

constexpr int kWeightSumSlot = 0;
constexpr int kNoSlot = -1;

// What `report_loss` has left.
template <int kSlot, int kHitsSlot>
struct LossSums {
  const double2* by_warp;
  int warps;

  static constexpr bool has(int slot) { return slot == kSlot || slot == kHitsSlot; }

  // To sums[slot][this warp].
  INLINE void collect(double* sums) const {
    double2 own{};
#pragma unroll 8
    for (int index = threadIdx.x; index < warps; index += kThreads) {
      own = {own.x + by_warp[index].x, own.y + by_warp[index].y};
    }
    const auto store = [&](int slot, double value) {
      const double total = sum_lanes<kWarp>(value);
      if (threadIdx.x % kWarp == 0) {
        sums[slot * kWarps + own_warp()] = total;
      }
    };
    store(kSlot, own.x);
    if constexpr (kHitsSlot != kNoSlot) {
      store(kHitsSlot, own.y);
    }
  }
};

// A thread keeps each total. It may share its launch with updates, so it never writes
// run->diverged, which those read.
template <bool kCountsDraws, class... Losses>
INLINE void advance(Run* run, Counters* counters, double* history, const double* weight_sums,
                    Losses... losses) {
  static_assert(kTotals <= kThreads);
  const int slot = threadIdx.x;
  // Read before the sums, so that all the loads are in flight together.
  RunState now = *run;
  Counters time = *counters;
  const double earlier = run->totals[min(slot, kTotals - 1)];
  double* sums = on_chip<double>(0);
  (losses.collect(sums), ...);
  const double weight_sum = batch_weight_sum(now.rows, weight_sums);
  __syncthreads();
  if (slot < kTotals && !now.diverged) {
    double batch = slot == kWeightSumSlot ? weight_sum : 0;
    if ((Losses::has(slot) || ...)) {
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        batch += sums[slot * kWarps + warp];
      }
    }
    move_on<kCountsDraws>(now, time);
    store_total(run->totals, history, now, slot, earlier + batch);
    if (slot == 0) {
      store_position(run, counters, now, time);
    }
  }
}

#if SCALES_LOSS
// After `advance`, by the thread that has stored the counters.
INLINE void advance_loss_scale(Run* run, Counters* counters, Real squared_norm) {
  if (threadIdx.x == 0 && !run->diverged && adapt_loss_scale(counters, squared_norm)) {
    run->overflowed = 1;
  }
}
#endif
