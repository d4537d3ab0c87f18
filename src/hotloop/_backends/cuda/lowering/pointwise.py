"""The jobs of pointwise.cuh, and the epilogue that a `Map` becomes."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import Job, job_for
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.operands import InMemory, Namer, loaded, row_count
from hotloop._backends.cuda.rows import stride
from hotloop._graph import ops
from hotloop._graph.formula import Formula
from hotloop._graph.values import Extent, Operand, Tensor

_HEADER = "pointwise.cuh"
PLACE = "auto row, auto column"
Statements = Callable[[Formula], list[str]]


def load_inputs(name: Namer, inputs: Iterable[tuple[int, Operand]], extent: Extent) -> list[str]:
    """Into the vec4s x0, x1, ..."""
    return [f"const Vec4<Real> x{n} = {loaded(name, value, extent)};" for n, value in inputs]


def vec4_statements(formula: Formula, first_arguments: Sequence[str] = ()) -> list[str]:
    """From the vec4s x0, x1, ... to y0, y1, ... The first arguments may be other expressions."""
    arguments = [
        *first_arguments,
        *(f"x{n}[i]" for n in range(len(first_arguments), formula.arity)),
    ]
    results = range(len(formula.results))
    body = emitter.statements(formula, arguments, [f"y{index}[i]" for index in results])
    return [
        *(f"Vec4<Real> y{index};" for index in results),
        "#pragma unroll",
        emitter.braced("for (int i = 0; i < 4; ++i)", body),
    ]


class CalledFormulas:
    """Functions, so that unrolled loops and the layers that share a formula have one copy of it."""

    def __init__(self) -> None:
        self._names: dict[Formula, str] = {}

    def statements(self, formula: Formula) -> list[str]:
        """As `vec4_statements`."""
        name = self._names.setdefault(formula, f"Formula{len(self._names)}")
        arguments = ", ".join(f"x{index}" for index in range(formula.arity))
        results = (f"const Vec4<Real> y{n} = ys.values[{n}];" for n in range(len(formula.results)))
        return [f"const auto ys = {name}::of({arguments});", *results]

    def definitions(self) -> Iterator[str]:
        for formula, name in self._names.items():
            count = len(formula.results)
            returned = f"return {{{{{', '.join(f'y{index}' for index in range(count))}}}}};"
            parameters = ", ".join(f"Vec4<Real> x{index}" for index in range(formula.arity))
            head = f"static __noinline__ Vec4s<{count}> of({parameters})"
            function = emitter.braced(head, [*vec4_statements(formula), returned])
            yield emitter.braced(f"struct {name}", [function]) + ";"


def _map_parts(
    name: Namer, op: ops.Map, first_input: int, statements: Statements
) -> tuple[list[str], list[str]]:
    """The lines that load the inputs from `first_input` on, and those that do the rest."""
    loads = load_inputs(name, list(enumerate(op.inputs))[first_input:], op.extent)
    stores = []
    for index, output in enumerate(op.outputs):
        assert isinstance(output, Tensor), "only row_loop.cuh keeps partial sums"
        stores.append(f"{name(output)}.store(row, column, y{index});")
    return loads, statements(op.formula) + stores


def epilogue_function(name: Namer, op: ops.Map, statements: Statements = vec4_statements) -> str:
    loads, rest = _map_parts(name, op, 1, statements)
    copied = "".join(f", x{index}" for index in range(1, len(op.inputs)))
    finish = emitter.braced(f"return [&, row, column{copied}](const Vec4<Real>& x0)", rest)
    return emitter.function(PLACE, [*loads, f"{finish};"])


def map_call(
    name: Namer, op: ops.Map, worker: str, rows: str, statements: Statements = vec4_statements
) -> str:
    loads, rest = _map_parts(name, op, 0, statements)
    function = emitter.function(PLACE, loads + rest)
    return emitter.call("for_each_vec4", [op.extent.width], worker, rows, function)


def declare_results(context: Context, op: ops.Scatter) -> str:
    source = context.graph.sources.index(op.source)
    return f"Real* results{source} = batch_results<{op.input.width}>(run, {source});"


def scatter_call(context: Context, name: Namer, op: ops.Scatter, worker: str) -> str:
    """It follows `declare_results`."""
    results = f"results{context.graph.sources.index(op.source)}"
    return emitter.call("scatter", [], worker, "rows", results, name(op.input))


def gathered(context: Context, op: ops.Gather, run: str) -> str:
    kind, source = (
        "uint8" if op.dtype == "uint8" else "Real",
        context.graph.sources.index(op.source),
    )
    return emitter.call("Gathered", [kind, op.output.size, op.is_aligned], run, source)


def vec4_job(context: Context, op: ops.Op, header: str, extent: Extent) -> Job:
    """With a thread for each vec4, as far as they fit."""
    vec4s = context.matrix_rows(extent.rows, extent.pixels) * stride(extent.width) // 4
    return job_for(op, header, context.blocks_for(vec4s))


def pointwise(context: Context, op: ops.Map | ops.Scatter) -> Job:
    extent = op.extent if isinstance(op, ops.Map) else op.input.extent
    job = vec4_job(context, op, _HEADER, extent)
    job.takes_any_threads, name = True, InMemory(context, job)
    if isinstance(op, ops.Map):
        job.function, job.call = "map", map_call(name, op, "block", row_count(*extent[:2]))
    else:
        lines = declare_results(context, op), scatter_call(context, name, op, "block")
        job.function, job.call = "scatter", "\n".join(lines)
    return job


def gather(context: Context, op: ops.Fused) -> Job:
    assert isinstance(op.producer, ops.Gather)
    job = vec4_job(context, op, _HEADER, op.epilogue.extent)
    job.takes_any_threads = True
    epilogue = epilogue_function(InMemory(context, job), op.epilogue)
    arguments = [gathered(context, op.producer, "run"), "BatchOrder(run, counters)", epilogue]
    return job.calling("gather", [], "block", "rows", *arguments)
