// The resident plan: one block trains a whole network as a fused region, many steps a launch. A
// sweep is a grid of such blocks.
//
// `train_member` runs the steps of a generated `Network`, which has:
//   kRows, kHasFixedRows   the most rows of its region, and whether they are not the batch's
//   kRowTiles              the warps that have rows
//   kUsesWarpgroups, kGathers, kGathersAhead, kNorms
//   kWeightSource          the array of the rows' weights in a mean, or `kUnweighted`
//   coefficients()         the formula for `compute_coefficients`
//   load(), save()         what its members' constructors do not load; and all that is trained
//   prefetch(index), gather_ahead(index)   for a row of the data set
//   begin_step()           clears its sums, and computes what follows from the parameters alone
//   pass(...)              takes a warp's rows through the region
//   accumulate()           adds the block's rows to the sums
//   finish_sums(rows)      computes what follows from those
//   report_losses(report)  calls report(slot, this thread's part of that total)
//   add_squares(squares)   adds this thread's part of each squared norm
//   update(by_rule, norms) returns whether a weight overflowed
#pragma once

#include "fused.cuh"
#include "resident_parameter.cuh"
#include "step.cuh"

constexpr int kUnweighted = -1;
// An update's coefficients take one thread microseconds, so this many compute those of coming
// steps.
constexpr int kPreparedSteps = 32;

// One model's buffers.
struct Member {
  Run* run;
  Counters* counters;
  double* history;
  Real* parameters;
  Real* optimizer_state;
  Real* constants;
  uint64 numbers[kNumbers];  // the kernel's arguments that its samples take
};

// What the loop keeps in shared memory, after the network's values.
template <class Network>
struct ChipRecords {
  Coefficients table[kPreparedSteps][kRules];
  RunState run;
  Counters counters;
  double totals[kTotals];
  double by_warp[kTotals][Network::kRowTiles];  // the batch's
  double squares[Network::kNorms + 1][kWarps];
  uint32 orders[2][Network::kGathers ? Network::kRows : 1];  // this batch's and the next one's
};

// The `Worker` (see pointwise.cuh) for ops on vectors: the block's first warp.
struct VectorWarp {};

template <int kWidth, class Visit>
INLINE void for_each_vec4(VectorWarp, int /* rows */, Visit visit) {
  for_own_columns<kWidth, kWarp>(0, [&](int column) { visit(0, column); });
}

template <int kWidth, int kLanes, class Visit>
INLINE void for_each_row(VectorWarp, int /* rows */, Visit visit) {
  visit(SharedRow<kWidth, kLanes>{0, true});
}

// The whole block sees their results afterwards.
template <class... Ops>
INLINE void run_vector_ops(Ops... ops) {
  if (own_warp() == 0) {
    ((ops(), __syncwarp()), ...);
  }
  __syncthreads();
}

template <class Value>
INLINE void copy_record(Value* destination, const Value* source, int count = 1) {
  if (threadIdx.x < count * sizeof(Value) / sizeof(int64)) {
    reinterpret_cast<int64*>(destination)[threadIdx.x] =
        reinterpret_cast<const int64*>(source)[threadIdx.x];
  }
}

// The small serial jobs go to the last threads, since a small batch leaves those without rows.
INLINE int thread_from_end() {
  return kThreads - 1 - threadIdx.x;
}

template <class Source>
INLINE void prefetch_row(Source source, uint32 index) {
  constexpr int kBytes = Source::kWidth * sizeof(*source.data);
  const uint64 row = reinterpret_cast<uint64>(source.row(index));
#pragma unroll 4
  for (int offset = 0; offset < kBytes - 1; offset += 32) {
    prefetch_to_l1(row + offset);
  }
  prefetch_to_l1(row + kBytes - 1);
}

// Computes a batch's row indices, and prefetches the rows. Any past a short batch repeat its last.
template <class Network>
INLINE void compute_row_indices(const Network& network, const RunState* run,
                                const Counters* counters, uint32* order) {
#pragma unroll 1
  for (int row = thread_from_end(); Network::kGathers && row < Network::kRows; row += kThreads) {
    const uint32 index = order[row] = BatchOrder(run, counters)[min(row, int(run->rows) - 1)];
    network.prefetch(index);
  }
}

template <class Network>
INLINE bool warp_has_rows() {
  return Network::kRowTiles == kWarps || own_warp() < Network::kRowTiles;
}

template <class Network>
INLINE uint32 index_to_gather(const uint32* order, WarpRows warp) {
  return Network::kGathers ? order[row_to_gather(warp, Network::kRows)] : 0;
}

template <class Network>
INLINE void gather_first_rows(Network& network, const uint32* order) {
  if (Network::kGathersAhead && warp_has_rows<Network>()) {
    network.gather_ahead(index_to_gather<Network>(order, {kFragmentSize * own_warp()}));
  }
}

// Each warp computes the whole of it, which is faster than a barrier.
template <class Network>
INLINE double chip_weight_sum(const RunState* run, const uint32* order) {
  if constexpr (Network::kWeightSource == kUnweighted) {
    return int(run->rows);
  } else {
    const int lane = threadIdx.x % kWarp;
    return sum_lanes<kWarp>(partial_weight_sum(run, order, Network::kWeightSource, lane, kWarp));
  }
}

INLINE void require_finite(RunState* run, double2 loss_and_hits) {
  if (!isfinite(loss_and_hits.x)) {
    run->diverged = 1;
  }
}

// Volatile, or else the load would take in neighbouring fields, which other threads write.
INLINE bool has_diverged(const volatile RunState* run) {
  return run->diverged;
}

// Forward and back. It passes a barrier after the last loss.
template <class Network>
INLINE void sum_gradients(Network& network, int rows, const uint32* order, double weight_sum) {
  constexpr int kBlockRows = kFragmentSize * Network::kRowTiles;
  network.begin_step();
#pragma unroll 1
  for (int first = 0;; first += kBlockRows) {
    const WarpRows warp{first + kFragmentSize * own_warp()};
    const uint32 index = index_to_gather<Network>(order, warp);
    if (warp_has_rows<Network>()) {
      network.pass(warp, rows, index, weight_sum);
    }
    block_barrier<Network::kUsesWarpgroups>();
    network.accumulate();
    if (Network::kRows <= kBlockRows || first + kBlockRows >= rows) {
      break;
    }
    __syncthreads();
  }
  network.finish_sums(rows);
}

// Every thread gets each squared norm, summed in a fixed order; and `unscale` after them.
template <class Network>
INLINE void sum_norms(const Network& network, ChipRecords<Network>& chip, double unscale,
                      Real* norms) {
  double squares[Network::kNorms + 1] = {};
  network.add_squares(squares);
#pragma unroll
  for (int norm = 0; norm < Network::kNorms; ++norm) {
    const double total = sum_lanes<kWarp>(squares[norm]);
    if (threadIdx.x % kWarp == 0) {
      chip.squares[norm][own_warp()] = total;
    }
  }
  __syncthreads();
#pragma unroll
  for (int norm = 0; norm < Network::kNorms; ++norm) {
    norms[norm] = sum_lanes<kWarps>(chip.squares[norm][threadIdx.x % kWarps]) * (unscale * unscale);
  }
  norms[Network::kNorms] = unscale;
}

// After a step's last barrier, since the next step needs none of it. A thread keeps each total.
template <class Network>
INLINE void count_batch(ChipRecords<Network>& chip, double* history, double weight_sum) {
  if (const int slot = thread_from_end(); slot < kTotals) {
    double batch = slot == kWeightSumSlot ? weight_sum : 0;
#pragma unroll
    for (int warp = 0; warp < Network::kRowTiles; ++warp) {
      batch += chip.by_warp[slot][warp];
    }
    RunState now = chip.run;
    now.passes -= now.position == 0;
    store_total(chip.totals, history, now, slot, chip.totals[slot] + batch);
  }
}

// Returns whether another step may follow.
template <class Network>
INLINE bool train_step(Network& network, ChipRecords<Network>& chip, Member member, int step) {
  const int rows = Network::kHasFixedRows ? Network::kRows : chip.run.rows;
  const uint32* order = chip.orders[step % 2];
  uint32* next_order = chip.orders[(step + 1) % 2];
  const double weight_sum = chip_weight_sum<Network>(&chip.run, order);
  const Real unscale = 1 / loss_scale(&chip.run, &chip.counters);
  // The coefficients that were prepared before a skipped step would count it.
  const int done = SCALES_LOSS ? step % kPreparedSteps : 0;
  const bool is_due =
      step % kPreparedSteps == 0 || (was_skipped(&chip.counters) && done <= thread_from_end());
  if (is_due && thread_from_end() < kPreparedSteps) {
    compute_coefficients(member.run, chip.counters.step + (thread_from_end() - done),
                         chip.table[thread_from_end()], network.coefficients());
  }
  if (thread_from_end() < Network::kRows) {
    for_next_batch(&chip.run, &chip.counters, [&](auto run, auto counters, int) {
      compute_row_indices(network, run, counters, next_order);
    });
  }
  sum_gradients(network, rows, order, weight_sum);
  if (has_diverged(&chip.run)) {
    return false;
  }

  if (thread_from_end() == 0) {
    RunState now = chip.run;
    Counters time = chip.counters;
    move_on<true>(now, time);
    store_position(&chip.run, &chip.counters, now, time);
  }
  if (warp_has_rows<Network>()) {
    network.report_losses([&](int slot, double own) {
      const double total = sum_lanes<kWarp>(own);
      if (threadIdx.x % kWarp == 0) {
        chip.by_warp[slot][own_warp()] = total;
      }
    });
  }
  gather_first_rows(network, next_order);
  Real norms[Network::kNorms + 1];
  if constexpr (Network::kNorms > 0) {
    sum_norms(network, chip, unscale, norms);
  }
  bool overflowed = network.update(chip.table[step % kPreparedSteps], norms);
#if SCALES_LOSS
  if (thread_from_end() == 0) {
    overflowed |= adapt_loss_scale(&chip.counters, norms[0]);
  }
#endif
  if constexpr (Network::kUsesWarpgroups) {
    publish_to_warpgroups();
  }
  overflowed = __syncthreads_or(overflowed);
  count_batch(chip, member.history, weight_sum);
  if (overflowed && thread_from_end() == 0) {
    chip.run.overflowed = 1;
  }
  return !overflowed;
}

// The records lie at `kOffset` of shared memory, which ends at `kEnd`.
template <class Network, int kOffset, int kEnd>
INLINE void train_member(Member member, int steps) {
  static_assert(kOffset + sizeof(ChipRecords<Network>) <= kEnd);
  if (member.run->diverged || member.run->overflowed) {
    return;
  }
  auto& chip = *on_chip<ChipRecords<Network>>(kOffset);
  copy_record<RunState>(&chip.run, member.run);
  copy_record(&chip.counters, member.counters);
  copy_record(chip.totals, member.run->totals, kTotals);
  for (int index = threadIdx.x; index < kTotals * Network::kRowTiles; index += kThreads) {
    chip.by_warp[index / Network::kRowTiles][index % Network::kRowTiles] = 0;
  }
  Network network{member, &chip.run, &chip.counters};
  compute_row_indices(network, member.run, member.counters, chip.orders[0]);
  network.load();
  block_barrier<Network::kUsesWarpgroups>();
  gather_first_rows(network, chip.orders[0]);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    if (!train_step(network, chip, member, step)) {
      break;
    }
  }
  __syncthreads();
  copy_record<RunState>(member.run, &chip.run);
  copy_record(member.counters, &chip.counters);
  copy_record(member.run->totals, chip.totals, kTotals);
  network.save();
}
