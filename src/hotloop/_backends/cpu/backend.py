"""The CPU backend, and its programs: tables of kernel calls for the thread pool."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.cpu import jit, thread_pool
from hotloop._backends.cpu.addresses import Addresses, Workspace
from hotloop._backends.cpu.kernel import Call, Callee
from hotloop._backends.cpu.launcher import CpuLauncher
from hotloop._backends.cpu.lowering import MOST_ROWS_AHEAD, Lowering, Shared
from hotloop._backends.cpu.machine import Target, host_processor, usable_cores
from hotloop._backends.cpu.matrix.operations import CpuOperations
from hotloop._backends.cpu.plan import Plan, Rows, Stage, make_plan
from hotloop._backends.cpu.records import CHUNK, PHASE, PhaseKind
from hotloop._backends.cpu.schedule import Phase
from hotloop._backends.host import HostBackend
from hotloop._backends.interface import Backend, Explanation, Program, Storage
from hotloop._backends.launcher import Launcher, Port
from hotloop._backends.layout import Arrangement, Layout
from hotloop._backends.memory import Buffer
from hotloop._backends.records import write_fields
from hotloop._backends.tasks import Operations
from hotloop._backends.view import View
from hotloop._graph import ops
from hotloop._graph.graph import Graph
from hotloop._graph.values import Form, Parameter, Tensor

# Waking a helper takes about as long as this much work.
_FLOPS_WORTH_A_HELPER = 10_000_000
# A step above this takes long enough that Ctrl-C should not have to wait for its end.
_FLOPS_OF_A_LONG_STEP = 5_000_000_000
_PHASE_TITLES = {
    PhaseKind.MEAN_WEIGHTS: "each thread, on its own rows",
    PhaseKind.OWN_ROWS: "each thread, on its own rows",
    PhaseKind.ALL_ROWS: "each thread, for its own weights, on all rows",
    PhaseKind.ONCE: "each thread, for its own weights or columns",
}


class CpuBackend(HostBackend):
    name = "cpu"
    has_launchers = True
    foreign_pool: thread_pool.ForeignPool | None = None  # for single steps

    def __init__(self, precision: str, threads: int | None, chunk_rows: int | None = None) -> None:
        self.precision = "float64" if precision == "float64" else "float32"
        self._threads = threads
        self._chunk_rows = chunk_rows
        self.target = Target(host_processor(), self.real.itemsize)

    def arrange(self, parameter: Parameter) -> Arrangement:
        outputs, target = parameter.outputs, self.target
        if parameter.form is Form.TABLE:
            return outputs, parameter.size // outputs, 1, parameter.channels
        # The last tap's channels are padded, since the input gradient reads whole panels of them.
        inputs = (parameter.taps - 1) * parameter.channels + target.padded(parameter.channels)
        inputs = inputs if parameter.form is Form.MATRIX else 1
        return target.padded(outputs), inputs, target.panel(outputs), parameter.channels

    def plan(self, graph: Graph, capacity: int, layout: Layout) -> Plan:
        return make_plan(graph, capacity, layout, self.target, self._threads, self._chunk_rows)

    def operations(self) -> Operations:
        return CpuOperations(self, self.target.processor, CpuBackend)

    def compile(self, graph: Graph, capacity: int, storage: Storage) -> Program:
        plan = self.plan(graph, capacity, storage.layout)
        self.require_memory(plan.nbytes, f"a batch of {capacity:,} rows")
        return CpuProgram(self, graph, capacity, storage, plan)

    def sweep_workers(
        self, graph: Graph, capacity: int, layout: Layout, members: int
    ) -> tuple[list[Backend], int]:
        """One thread per member, which needs no barriers. A few members get several each."""
        threads = self._threads or usable_cores()
        if 2 * members <= threads:
            return [self], 1
        return [CpuBackend(self.precision, threads=1) for _ in range(min(members, threads))], 1

    def explain(self, graph: Graph, capacity: int, layout: Layout) -> Explanation:
        plan = self.plan(graph, capacity, layout)
        gradients = "gradients of their own" if plan.gradients.copy_size else "shared gradients"
        chunk_rows = max(rows.chunk_rows for rows in plan.rows.values())
        lines = [
            f"Threads: {plan.threads}, with {self.target.processor.vectors.name}, "
            f"chunks of up to {chunk_rows} rows and {gradients}."
        ]
        for phase in (phase for stage in plan.stages.values() for phase in stage.phases):
            lines += [f"  {_title(phase)}:", *(f"    {ops.op_name(op)}" for op in phase.ops)]
        nbytes = plan.nbytes + plan.stores_gradients * layout.trained_size * self.real.itemsize
        return Explanation("layered", "The CPU has no other.", lines, nbytes)


def _title(phase: Phase) -> str:
    if phase.rows == 1 and phase.kind == PhaseKind.OWN_ROWS:
        return "one thread, on a single row"
    return _PHASE_TITLES[phase.kind] + (f" (of {phase.rows:,})" if phase.rows else "")


class CpuProgram(Program):
    def __init__(
        self, backend: CpuBackend, graph: Graph, capacity: int, storage: Storage, plan: Plan
    ) -> None:
        super().__init__(backend, graph, capacity, storage)
        self._plan, self._foreign_pool = plan, backend.foreign_pool
        self._batch_runners: dict[str, tuple[int, Callable[[], None]]] = {}  # with their rows
        self._workspaces = self._make_workspaces()
        self._indices = [
            backend.zeros((plan.rows[None].chunk_rows + MOST_ROWS_AHEAD,), np.int64)
            for _ in range(plan.partitions)
        ]
        self._chunks = backend.zeros((plan.partitions,), CHUNK)
        self._chunks.on_host["indices"] = [indices.address for indices in self._indices]
        self._tables: list[NDArray[Any]] = []
        self._jobs: dict[str, thread_pool.Job] = {}

    def _make_workspaces(self) -> list[Workspace]:
        backend, plan = self.backend, self._plan

        def slots(rows: Rows) -> list[Buffer]:
            return [backend.reserve(nbytes) for nbytes in rows.buffers.slot_bytes]

        whole = {count: slots(rows) for count, rows in plan.rows.items() if rows.is_whole}
        copies = backend.zeros((plan.partitions, plan.gradients.copy_size), backend.real)
        reduction_buffer = backend.reserve(plan.reduction_bytes)
        return [
            Workspace(
                whole | {count: slots(r) for count, r in plan.rows.items() if not r.is_whole},
                reduction_buffer,
                backend.reserve(plan.scratch_bytes),
                backend.allocate((plan.coefficient_count,), backend.real),
                copies,
                self.constants,
                self.record,
            )
            for _ in range(plan.partitions)
        ]

    def _table(self, values: Any) -> int:
        self._tables.append(
            values if isinstance(values, np.ndarray) else np.array(values, np.int64)
        )
        return self._tables[-1].ctypes.data

    def _linked(self, call: Call) -> tuple[int, int]:
        """The addresses of its function and of its arguments."""
        kernel, arguments = call
        values = [
            each
            if isinstance(each, int)
            else self._table(self._linked(each) if isinstance(each, Callee) else each)
            for each in arguments.values()
        ]
        return jit.kernel_address(kernel, tuple(arguments), self._plan.target), self._table(values)

    def _job(self, stage: str) -> thread_pool.Job:
        if stage not in self._jobs:
            self._jobs[stage] = self._link(self._plan.stages[stage])
        return self._jobs[stage]

    def _link(self, stage: Stage) -> thread_pool.Job:
        """Compile a stage's kernels, and fill in the tables that call them."""
        plan, shared = self._plan, Shared()
        lowerings = [
            Lowering(Addresses(plan, self.storage, workspace, partition), shared)
            for partition, workspace in enumerate(self._workspaces)
        ]
        call_lists = [list(each.calls(phase)) for phase in stage.phases for each in lowerings]
        calls = list(map(self._linked, itertools.chain.from_iterable(call_lists)))
        phases = [
            (p.kind, p.rows or 0, plan.rows[p.rows].chunk_rows, plan.rows[p.rows].is_whole)
            for p in stage.phases
        ]
        advance = stage.advance or ops.Advance()
        fields = {
            "partitions": plan.partitions,
            "phase_count": len(phases),
            "total_count": self.total_count,
            "training_slots": sum(1 << slot for slot in stage.training_slots) * advance.steps,
            "advances": stage.advance is not None,
            "counts_draws": advance.draws,
            "counts_steps": advance.steps,
            "phases": self._table(np.array(phases, PHASE)),
            "first_calls": self._table([0, *itertools.accumulate(map(len, call_lists))]),
            "calls": self._table(calls),
            "chunks": self._chunks.address,
            "run": self.record.address,
            "counters": self.storage.counters.address,
            "history": self.history.address,
        }
        return thread_pool.Job(fields, plan.target)

    def run(self, stage: str, steps: int) -> None:
        (feed,), status = self.feeds, self.record.on_host[0]
        if not (status["diverged"] or status["overflowed"]):
            self._runner(stage, steps, min(feed.rows, feed.batch_size))()

    def _runner(self, stage: str, steps: int, rows: int) -> Callable[[], None]:
        plan, job = self._plan, self._job(stage)
        step_flops = rows * plan.flops_per_row + plan.other_flops
        threads = plan.threads if steps * step_flops > _FLOPS_WORTH_A_HELPER else 1
        caller_waits = step_flops > _FLOPS_OF_A_LONG_STEP
        if threads == steps == 1 and not caller_waits:
            return job.run_step_alone
        if self._foreign_pool and threads > steps == 1:
            return functools.partial(job.run_step_in, self._foreign_pool, threads)
        return functools.partial(job.run, threads, steps, caller_waits)

    def launcher(self, stage: str, most_rows: int, ports: Sequence[Port]) -> Launcher:
        step_for = functools.partial(self._runner, stage, 1)
        return CpuLauncher(self, self._plan.target, most_rows, ports, step_for)

    def run_batch(self, stage: str, rows: int, addresses: Sequence[int], stream: int) -> None:
        record = self.record.on_host.data
        write_fields(record, 0, "rows", rows, 0, rows, rows)
        write_fields(record, 0, "sources", *addresses)
        known_rows, runner = self._batch_runners.get(stage, (0, None))
        if rows != known_rows or not runner:
            self._batch_runners[stage] = rows, (runner := self._runner(stage, 1, rows))
        runner()

    def read(self, tensor: Tensor, rows: int) -> NDArray[Any]:
        return tensor.from_matrix(np.asarray(self._view(tensor))[: tensor.rows or rows])

    def expose(self, tensor: Tensor) -> View:
        self.backend.fill(self._buffer(tensor), 0)
        return self._view(tensor)

    def _buffer(self, tensor: Tensor) -> Buffer:
        slot, start, stop = self._plan.rows[tensor.rows].buffers.places[tensor]
        return self._workspaces[0].slots[tensor.rows][slot].rows(start, stop)

    def _view(self, tensor: Tensor) -> View:
        buffer, target = self._buffer(tensor), self._plan.target
        shape = (tensor.rows or self.capacity, tensor.pixels, tensor.width)
        strides = (target.row_stride(tensor), target.stride(tensor.width), 1)
        return View(buffer.address, shape, strides, self.backend.real, buffer.owner)
