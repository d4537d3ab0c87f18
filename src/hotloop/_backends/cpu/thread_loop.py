"""The loop that each thread of the pool runs. It reads the network from tables.

A phase's work is cut into fixed partitions. A thread claims its own first, then steals any that
nobody has started. So a descheduled thread holds nobody up, and the bits depend only on the number
of partitions. Whoever finishes a phase's last partition closes the phase and opens the next.
"""

import math
from dataclasses import dataclass

from hotloop._backends.cpu import instructions as cpu
from hotloop._backends.cpu.code import FLOAT64, INT64, Code, Record, Value, Variable
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.records import CHUNK, CLAIM_STRIDE, JOB, PHASE, STOPPED, PhaseKind
from hotloop._backends.records import COUNTERS, HISTORY_LENGTH, RUN
from hotloop._graph.ops import WEIGHT_SUM

# A few microseconds. After that a waiting thread looks for work, and gives its core away.
_SPINS_BEFORE_STEALING = 200


@dataclass(frozen=True)
class ThreadLoop(Kernel):
    """Its argument is the address of a `JOB` record. Threads number themselves as they come."""

    def emit(self, code: Code) -> None:
        job = Record(code, code.argument("job"), JOB)
        thread = cpu.increment(job.field("arrivals")) - 1
        is_needed = (thread < job["threads"]) | (cpu.load_acquire(job.field("cancelled")) > 0)
        with code.when(is_needed), cpu.flushing_denormals(code):
            _Loop(code, job).emit(thread)


class _Loop:
    def __init__(self, code: Code, job: Record) -> None:
        self._code, self._job = code, job

    @property
    def _run(self) -> Record:
        return Record(self._code, self._job["run"], RUN)

    @property
    def _counters(self) -> Record:
        return Record(self._code, self._job["counters"], COUNTERS)

    def _phase(self, number: Value | int) -> Record:
        return Record(self._code, self._job["phases"] + number * PHASE.itemsize, PHASE)

    def _chunk(self, partition: Value) -> Record:
        return Record(self._code, self._job["chunks"] + partition * CHUNK.itemsize, CHUNK)

    def _open_phase(self) -> Value:
        return cpu.load_acquire(self._job.field("phase"))

    def _is_cancelled(self) -> Value:
        return cpu.load_acquire(self._job.field("cancelled")) > 0

    def emit(self, thread: Value) -> None:
        code, job = self._code, self._job
        phase = Variable(code, self._open_phase())
        # From a thread that missed the last phase, and is likely still absent.
        is_stealing = Variable(code, code.boolean(False))
        with code.repeat_while(lambda: phase.value < STOPPED):
            self._try_partitions(phase.value, thread, job["threads"])
            first = code.where(is_stealing.value, code.integer(_SPINS_BEFORE_STEALING), 0)
            spins, is_stealing.value = Variable(code, first), code.boolean(False)
            with code.repeat_while(lambda: self._open_phase().equals(phase.value)):
                with code.when(spins.value < _SPINS_BEFORE_STEALING):
                    cpu.pause(code)
                with code.when(spins.value.equals(_SPINS_BEFORE_STEALING)):
                    is_stealing.value = self._try_partitions(phase.value, 0, 1)
                with code.when(spins.value > _SPINS_BEFORE_STEALING):
                    cpu.call(job["yield_processor"])
                spins.value += 1
            phase.value = self._open_phase()

    def _try_partitions(self, phase: Value, first: Value | int, step: Value | int) -> Value:
        """Does the unclaimed ones of first, first + step, ... Gives whether there was one."""
        code, job = self._code, self._job
        did_any = Variable(code, code.boolean(False))
        with code.loop(first, job["partitions"], step) as partition:
            claim = code.pointer(job.address + JOB.itemsize, INT64) + CLAIM_STRIDE * partition
            with (
                code.when(cpu.load_acquire(claim).equals(phase)),
                code.when(cpu.increment_from(claim, phase)),
            ):
                did_any.value = code.boolean(True)
                self._do_partition(phase % job["phase_count"], partition)
                finished = cpu.increment(job.field("finished_partitions"))
                with code.when(finished.equals((phase + 1) * job["partitions"])):
                    following = code.where(self._close_phase(phase), phase + 1, STOPPED)
                    cpu.store_release(job.field("phase"), following)
        return did_any.value

    def _do_partition(self, number: Value, partition: Value) -> None:
        code, job, run, counters = self._code, self._job, self._run, self._counters
        phase, chunk = self._phase(number), self._chunk(partition)
        chunk["seed"] = run["seed"]
        chunk["draws"], chunk["step"] = counters["draws"], counters["step"]
        rows = code.where(phase["rows"] > 0, phase["rows"], run["rows"])
        has_own_rows = phase["kind"] <= int(PhaseKind.OWN_ROWS)
        first = Variable(code, code.where(has_own_rows, rows * partition // job["partitions"], 0))
        last = code.where(has_own_rows, rows * (partition + 1) // job["partitions"], rows)
        with code.when(has_own_rows):
            weight_sum = self._weight_sum()
            chunk["inverse_weight_sum"] = code.where(weight_sum > 0, 1 / weight_sum, 0)
            self._clear_totals(chunk)
        entry = code.pointer(job["first_calls"], INT64) + (number * job["partitions"] + partition)
        most_rows = code.where(phase["kind"].equals(int(PhaseKind.ONCE)), rows, phase["chunk_rows"])
        chunk["accumulates"] = code.integer(0)
        # A partition without rows still makes its calls once, to clear its gradients.
        goes_on = Variable(code, code.boolean(True))
        with code.repeat_while(lambda: goes_on.value):
            chunk["rows"] = code.intrinsic("smin", most_rows, last - first.value)
            chunk["batch_row"] = first.value
            chunk["tensor_row"] = first.value * phase["is_whole"]
            with code.loop(entry[0], entry[1]) as index:
                call = code.pointer(job["calls"], INT64) + 2 * index
                cpu.call(call[0], call[1], chunk.address)
            first.value += chunk["rows"]
            chunk["accumulates"] = code.integer(1)
            goes_on.value = (first.value < last) & ~self._is_cancelled()

    def _clear_totals(self, record: Record) -> None:
        with self._code.loop(0, self._job["total_count"]) as slot:
            record.field("totals")[slot] = self._code.constant(0, FLOAT64)

    def _weight_sum(self) -> Value:
        is_summed = self._phase(0)["kind"].equals(int(PhaseKind.MEAN_WEIGHTS))
        summed = self._job.field("totals")[WEIGHT_SUM]
        return self._code.where(is_summed, summed, self._run["rows"].to_float(FLOAT64))

    def _close_phase(self, phase: Value) -> Value:
        """The work between phases, which one thread does. Gives whether to go on."""
        code, job, run = self._code, self._job, self._run
        kind, totals = self._phase(phase % job["phase_count"])["kind"], job.field("totals")
        # Any other kind comes before the update, so the step has changed nothing.
        goes_on = Variable(code, kind.equals(int(PhaseKind.ONCE)) | ~self._is_cancelled())
        with (
            code.when(goes_on.value & (kind <= int(PhaseKind.OWN_ROWS))),
            code.loop(0, job["total_count"]) as slot,
        ):
            with code.loop(0, job["partitions"]) as partition:
                totals[slot] += self._chunk(partition).field("totals")[slot]
            trains = ((job["training_slots"] >> slot) & 1) > 0
            with code.when(trains & ~(abs(totals[slot]) < math.inf)):
                run["diverged"], goes_on.value = code.integer(1), code.boolean(False)
        with code.when(goes_on.value & ((phase + 1) % job["phase_count"]).equals(0)):
            with code.when(job["advances"] > 0):
                self._advance()
            self._clear_totals(job)
            has_more = phase + 1 < job["steps"] * job["phase_count"]
            goes_on.value = has_more & run["overflowed"].equals(0)
        return goes_on.value

    def _advance(self) -> None:
        code, job, run, counters = self._code, self._job, self._run, self._counters
        counters["step"] += job["counts_steps"]
        counters["draws"] += job["counts_draws"]
        run["steps"] += 1
        of_step, of_pass, count = job.field("totals"), run.field("totals"), job["total_count"]
        of_step[WEIGHT_SUM] = self._weight_sum()
        with code.loop(0, count) as slot:
            of_pass[slot] += of_step[slot]
        run["position"] += run["rows"]
        with code.when(run["position"].equals(run["dataset_rows"])):
            history = code.pointer(job["history"], FLOAT64) + run["passes"] % HISTORY_LENGTH * count
            with code.loop(0, count) as slot:
                history[slot] = of_pass[slot]
            self._clear_totals(run)
            run["position"] = code.integer(0)
            run["passes"] += 1
            counters["epoch"] += run["shuffle"]
        left = run["dataset_rows"] - run["position"]
        run["rows"] = code.intrinsic("smin", run["batch_size"], left)
