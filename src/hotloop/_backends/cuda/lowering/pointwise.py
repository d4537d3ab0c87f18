"""The jobs of pointwise.cuh, and the epilogue that a `Map` becomes."""

from collections.abc import Sequence
from functools import partial

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import Job
from hotloop._backends.cuda.lowering.context import Context, Namer, job_for
from hotloop._graph import ops
from hotloop._graph.formula import Formula
from hotloop._graph.values import Source, Tensor, Vector

_HEADER = "pointwise.cuh"
_PLACE = "auto row, auto column"


def _map_parts(name: Namer, op: ops.Map, first_input: int) -> tuple[list[str], list[str]]:
    """The lines that load the inputs from `first_input` on, and those that do the rest."""
    loads = []
    for index, value in list(enumerate(op.inputs))[first_input:]:
        row = "0" if isinstance(value, Vector) else "row"
        loads.append(f"const Vec4<Real> x{index} = {name(value)}.load({row}, column);")
    stores = [
        f"{name(y)}.store(row, column, y{index});"
        for index, y in enumerate(op.outputs)
        if isinstance(y, Tensor)
    ]
    return loads, vec4_statements(op.formula) + stores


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


def epilogue_function(name: Namer, op: ops.Map) -> str:
    loads, rest = _map_parts(name, op, first_input=1)
    copied = "".join(f", x{index}" for index in range(1, len(op.inputs)))
    finish = emitter.braced(f"return [&, row, column{copied}](const Vec4<Real>& x0)", rest)
    return emitter.function(_PLACE, [*loads, f"{finish};"])


def _vec4_function(name: Namer, op: ops.Vec4Map) -> str:
    arguments = [f"x{index}[{i}]" for index in range(len(op.inputs)) for i in range(4)]
    lines = [
        f"const Vec4<Real> x{index} = {name(tensor)}.load(row, column);"
        for index, tensor in enumerate(op.inputs)
    ]
    lines += [
        "Vec4<Real> y;",
        *emitter.statements(op.formula, arguments, [f"y[{i}]" for i in range(4)]),
        f"{name(op.output)}.store(row, column, y);",
    ]
    return emitter.function(_PLACE, lines)


Pointwise = ops.Map | ops.Vec4Map | ops.Scatter


def pointwise_call(name: Namer, op: Pointwise, worker: str) -> str:
    """A scatter needs `results`, from `declare_results`."""
    if isinstance(op, ops.Scatter):
        return emitter.call("scatter", [], worker, "rows", "results", name(op.input))
    if isinstance(op, ops.Map):
        loads, rest = _map_parts(name, op, first_input=0)
        function = emitter.function(_PLACE, loads + rest)
    else:
        function = _vec4_function(name, op)
    return emitter.call("for_each_vec4", [op.tensors[0].width], worker, "rows", function)


def pointwise(context: Context, op: Pointwise) -> list[Job]:
    job = job_for(op, _HEADER, context.blocks_for_vec4s(op.tensors[0].width))
    job.function, job.call = "map", pointwise_call(partial(context.operand, job), op, "block")
    if isinstance(op, ops.Scatter):
        job.function, job.call = "scatter", f"{declare_results(op)}\n{job.call}"
    return [job]


def gathered(op: ops.Gather, run: str) -> str:
    kind = "uint8" if op.dtype == "uint8" else "Real"
    return emitter.call("Gathered", [kind, op.output.size, op.is_aligned], run, op.source.value)


def declare_results(op: ops.Scatter) -> str:
    return f"Real* results = batch_results<{op.input.width}>(run, {Source.RESULTS.value});"


def gather(context: Context, op: ops.Fused) -> list[Job]:
    producer, width = op.producer, op.producer.output.width
    assert isinstance(producer, ops.Gather)
    job = job_for(op, _HEADER, context.blocks_for_vec4s(width))
    epilogue = epilogue_function(partial(context.operand, job), op.epilogue)
    arguments = [gathered(producer, "run"), "BatchOrder(run, counters)", epilogue]
    return [job.calling("gather", [], "block", "rows", *arguments)]
