"""Writes the resident kernel: the `Network` that resident.cuh trains."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.fused.dataflow import fragments
from hotloop._backends.cuda.fused.layout import VECTOR
from hotloop._backends.cuda.fused.source import RegionWriter, fetch, loss_sums, on_chip
from hotloop._backends.cuda.job import Argument, Job, Stored
from hotloop._backends.cuda.limits import WARP
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.operands import InMemory
from hotloop._backends.cuda.lowering.writers import stops_update
from hotloop._backends.cuda.resident import vectors
from hotloop._backends.cuda.resident.layout import LoopOp, ResidentStep
from hotloop._backends.records import COUNTERS
from hotloop._graph import ops
from hotloop._graph.values import Form, Parameter, PartialSums
from hotloop._graph.verifier import verify_plan

NAME = "hotloop_resident"


class _Trained(NamedTuple):
    """A parameter's `ResidentWeight` or `ResidentVector`."""

    parameter: Parameter
    name: str
    declaration: str
    storage: str
    gradient: str  # the last arguments of its methods


def resident_source(step: ResidentStep, blocks: int, gathers_ahead: bool) -> tuple[str, list[int]]:
    """And the kernel's last arguments, such as a dropout's rate.

    `blocks` share a multiprocessor. `gathers_ahead` loads a batch during the last update.
    """
    context, (network, numbers) = step.context, _network(step, gathers_ahead)
    names = [f"number{index}" for index in range(len(numbers))]
    member = [
        "runs + index",
        f"counters + index * {COUNTERS.itemsize // step.counters_bytes}",
        "history + index * kHistoryLength * kTotals",
        f"parameters + index * {context.layout.size}",
        "optimizer_state + index * state_size",
        "constants",
        f"{{{', '.join(names)}}}",
    ]
    template = "Network", step.records_offset, step.needs.shared_bytes
    body = [
        "const int64 index = blockIdx.x;",
        emitter.call("train_member", template, f"{{{', '.join(member)}}}", "steps") + ";",
    ]
    head = (
        f'\nextern "C" __global__ __launch_bounds__(kThreads, {blocks})\n'
        f"void {NAME}(Run* runs, Counters* counters, double* history, Real* parameters,\n"
        "    Real* optimizer_state, Real* constants, int64 state_size, int steps"
        f"{''.join(f', uint64 {name}' for name in names)})"
    )
    parts = [
        context.preamble(WARP * step.region.block_shape.warps),
        f"constexpr int kNumbers = {max(1, len(numbers))};",
        '#include "resident.cuh"',
        emitter.braced("\nstruct Network", network) + ";",
        emitter.braced(head, body),
    ]
    return "\n".join([*parts, ""]), numbers


def _network(step: ResidentStep, gathers_ahead: bool) -> tuple[list[str], list[int]]:
    context, region, job = step.context, step.region, Job("", "")
    writer, trained = RegionWriter(context, region, job), list(_trained(step))
    loop_ops = [op for op in context.graph.ops if isinstance(op, LoopOp)]
    planned = [*region.ops, *step.vector_ops, *loop_ops]
    verify_plan(context.graph, planned, [each.parameter for each in trained])

    sources = writer.sources("member.run")
    losses = [op for op in planned if isinstance(op, ops.Loss)]
    sums = [f"sum{index}" for index in range(len(region.sums))] + list(map(loss_sums, losses))
    before, after = vectors.split(step.vector_ops)
    frozen = [
        each for each in step.parameter_slots.items() if each[0].value not in step.update.rule_of
    ]
    stopping = [op for op in losses if stops_update(op) and op in region.ops]
    methods = {
        "auto coefficients() const": [f"return {context.rules.coefficient_function};"],
        "void load()": fetch(InMemory(context, job), frozen, region.block_shape.warps),
        "void save() const": [f"{each.name}.save({each.storage});" for each in trained],
        "void prefetch(uint32 index) const": [f"prefetch_row({name}, index);" for name in sources],
        "void gather_ahead(uint32 index)": [writer.gather_ahead("index")] if gathers_ahead else [],
        "void begin_step()": [
            *(f"{name} = {{}};" for name in sums),
            *vectors.run_vector_ops(before, step.vector_offsets),
        ],
        "void pass(WarpRows warp, int rows, uint32 index, double weight_sum)": [
            *writer.iteration(gathers_ahead),
            *(f"require_finite(run, {loss_sums(op)});" for op in stopping),
        ],
        "void accumulate()": writer.accumulate(),
        "void finish_sums(int rows)": _finish_sums(step, after),
        "void add_squares(double* squares) const": list(_add_squares(step.update, trained)),
        "bool update(const Coefficients* by_rule, const Real* norms)": _update(step, trained),
    }
    reports = [f"report({op.slot}, {loss_sums(op)}.x);" for op in losses]
    reports += [
        f"report({op.hits_slot}, {loss_sums(op)}.y);"
        for op in losses
        if isinstance(op, ops.CrossEntropy)
    ]
    numbers: list[int] = []
    lines = [
        *_constants(step, gathers_ahead),
        "const Member member;",
        "RunState* const run;",
        "const Counters* const counters;",
        *(
            f"{a.kind} const a{index} = {_value(a, numbers)};"
            for index, a in enumerate(job.arguments)
        ),
        *(f"const decltype({value}) {name} = {value};" for name, value in sources.items()),
        *(each.declaration for each in trained),
        *writer.declare_sums(),
        *(f"double2 {loss_sums(op)};" for op in losses),
        *([writer.declare_ahead()] if gathers_ahead else []),
        *(emitter.braced(f"INLINE {head}", lines) for head, lines in methods.items()),
        "template <class Report>",
        emitter.braced("INLINE void report_losses(Report report) const", reports),
    ]
    return lines, numbers


def _constants(step: ResidentStep, gathers_ahead: bool) -> list[str]:
    region, graph = step.region, step.context.graph
    weights = [graph.sources.index(op.source) for op in graph.ops if isinstance(op, ops.SumWeights)]
    assert region.flow.gathers or not weights, "a mean's weights come with those of its rows"
    constants = {
        "int kRows": step.rows,
        "bool kHasFixedRows": region.flow.rows is not None,
        "int kRowTiles": region.block_shape.row_tiles,
        "bool kUsesWarpgroups": region.uses_warpgroups,
        "bool kGathers": bool(region.flow.gathers),
        "bool kGathersAhead": gathers_ahead,
        "int kNorms": len(step.update.norms),
    }
    lines = [
        f"static constexpr {name} = {str(value).lower()};" for name, value in constants.items()
    ]
    return [*lines, f"static constexpr int kWeightSource = {[*weights, 'kUnweighted'][0]};"]


def _value(argument: Argument, numbers: list[int]) -> str:
    """A number is added to `numbers`."""
    if isinstance(argument.value, Stored):
        return f"member.{argument.value.buffer} + {argument.value.offset}"
    assert isinstance(argument.value, int), "nothing passes through memory"
    numbers.append(argument.value)
    return f"member.numbers[{len(numbers) - 1}]"


def _trained(step: ResidentStep) -> Iterator[_Trained]:
    """Each parameter that has a gradient on chip."""
    context, warps = step.context, step.region.block_shape.warps
    # A gradient's type and its value.
    gradients: dict[Parameter, list[str]] = {}
    for index, accumulator in enumerate(step.region.sums):
        for op in accumulator.sum.ops:
            gradients[op.output.parameter] = [str(accumulator), f"sum{index}"]
    for term, offset in step.vector_offsets.items():
        if isinstance(term, vectors.GradientTerm):
            zeros = f"VectorGradient<{term.width}, {min(warps, fragments(term.width))}, 1, 0>"
            gradients.setdefault(term.parameter, [zeros, "{}"]).append(f"{VECTOR}({offset})")
    for index, (parameter, (gradient, *values)) in enumerate(gradients.items()):
        slots = [each for each in step.parameter_slots.items() if each[0].value == parameter]
        chip, *others = (
            on_chip(*each) for each in sorted(slots, key=lambda s: s[0].kind == VECTOR)
        )
        if others:
            chip = f"BiasAndVector<{step.region.unit.bias}>{{{chip}, {others[0]}}}"
        kind = "ResidentVector" if parameter.form is Form.VECTOR else "ResidentWeight"
        kind += f"<{gradient}, {context.rules[parameter].state_size}, decltype({chip})>"
        name, storage = f"parameter{index}", _storage(context, parameter)
        declaration = f"{kind} {name}{{{storage}, {chip}}};"
        yield _Trained(parameter, name, declaration, storage, ", ".join(values))


def _storage(context: Context, parameter: Parameter) -> str:
    offset, stride = context.layout.placements[parameter].offset, context.layout.trained_size
    return f"{{member.parameters + {offset}, member.optimizer_state + {offset}, {stride}}}"


def _finish_sums(step: ResidentStep, after: Sequence[vectors.VectorOp]) -> list[str]:
    lines = [
        f"sum{index}.store_vector({VECTOR}({step.vector_offsets[each.vector]}));"
        for index, (each, _, _) in enumerate(step.region.sums)
        if isinstance(each.vector, PartialSums)
    ]
    barrier = ["__syncthreads();"] * bool(lines)
    return [*lines, *barrier, *vectors.run_vector_ops(after, step.vector_offsets)]


def _add_squares(update: ops.Update, trained: Sequence[_Trained]) -> Iterator[str]:
    for each in trained:
        if norms := [index for index, norm in enumerate(update.norms) if each.parameter in norm]:
            lines = [f"const Real own = {each.name}.squares({each.gradient});"]
            yield emitter.braced("", lines + [f"squares[{index}] += own;" for index in norms])


def _update(step: ResidentStep, trained: Sequence[_Trained]) -> list[str]:
    """A bias directly follows its weight, whose arithmetic then hides its shuffles."""
    rules, lines = step.context.rules, ["bool overflowed = false;"]
    gradient = "gradient * norms[kNorms]" if step.context.loss_scale else "gradient"
    for code in (rules[rule.parameters[0]] for rule in step.update.rules):
        body = [f"const Real norm{own} = norms[{index}];" for own, index in enumerate(code.norms)]
        body.append(f"return {code.function}(weight, {gradient}, others...);")
        function = emitter.function("Real& weight, Real gradient, auto&&... others", body)
        lines.append(f"const auto rule{code.index} = {function};")
        lines.append(f"const Coefficients now{code.index} = by_rule[{code.index}];")
    for each in trained:
        index = rules[each.parameter].index
        lines.append(f"overflowed |= {each.name}.update(rule{index}, now{index}, {each.gradient});")
    return [*lines, "return overflowed;"]
