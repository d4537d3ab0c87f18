"""The jobs of rowwise.cuh."""

from functools import partial

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import Job, Scratch
from hotloop._backends.cuda.limits import WARP
from hotloop._backends.cuda.lowering.context import Context, Namer, job_for, stride
from hotloop._graph import ops
from hotloop._graph.values import Source

_HEADER = "rowwise.cuh"
LOSS_BYTES_A_WARP = 16

Loss = ops.CrossEntropy | ops.PointwiseLoss
Rowwise = ops.Softmax | ops.SoftmaxGradient | Loss


def rowwise_call(name: Namer, op: Rowwise, lanes: int, worker: str) -> str:
    """`lanes` share a row. A loss needs the batch's `weight_sum`, and gives its thread's sums."""
    match op:
        case ops.Softmax():
            return emitter.call("softmax", [lanes], worker, "rows", name(op.input), name(op.output))
        case ops.SoftmaxGradient():
            operands = map(name, (op.probabilities, op.grad, op.output))
            return emitter.call("softmax_gradient", [lanes], worker, "rows", *operands)
    shared = [worker, "rows", "weight_sum", *map(name, (op.prediction, op.target, op.row_weights))]
    if isinstance(op, ops.CrossEntropy):
        own = name(op.class_weights), name(op.output), emitter.literal(op.smoothing)
        return emitter.call("cross_entropy", [lanes], *shared, *own)
    formula = emitter.function(
        "Real y, Real target, Real& loss, Real& gradient, Real& hit",
        emitter.statements(op.formula, ["y", "target"], ["loss", "gradient", "hit"]),
    )
    return emitter.call("pointwise_loss", [op.mean], *shared, name(op.output), formula)


def rowwise(context: Context, op: Rowwise) -> list[Job]:
    vec4s = stride(op.tensors[0].width) // 4
    lanes = min(WARP, 1 << (vec4s - 1).bit_length())
    threads_a_row = vec4s if isinstance(op, ops.PointwiseLoss) else lanes
    job = job_for(op, _HEADER, context.blocks_for(context.capacity * threads_a_row))
    job.function = "loss" if isinstance(op, Loss) else "softmax"
    job.call = rowwise_call(partial(context.operand, job), op, lanes, "block")
    if isinstance(op, Loss):
        job.call = f"{declare_weight_sum(context, job)}\n{report_loss(context, job, job.call)}"
    return [job]


def sum_weights(context: Context, op: ops.SumWeights) -> list[Job]:
    job = job_for(op, _HEADER, WARP)
    context.weight_sums = Scratch(8 * WARP)
    job.writes.append(context.weight_sums)
    arguments = [Source.MEAN_WEIGHTS.value, job.argument("double*", context.weight_sums)]
    return [job.calling("sum_weights", [], "block", "run", "BatchOrder(run, counters)", *arguments)]


def declare_weight_sum(context: Context, job: Job) -> str:
    sums = job.reading("double*", context.weight_sums)
    return f"const double weight_sum = batch_weight_sum(rows, {sums});"


def report_loss(context: Context, job: Job, sums: str) -> str:
    context.loss_sums = Scratch(LOSS_BYTES_A_WARP * job.blocks * job.threads // WARP)
    job.writes.append(context.loss_sums)
    return f"report_loss(block, run, {sums}, {job.argument('double2*', context.loss_sums)})"
