"""The ops. The reference backend gives each one's exact meaning."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property

from hotloop._graph.formula import IDENTITY, Formula
from hotloop._graph.values import (
    Gradient,
    Operand,
    Parameter,
    PartialSums,
    Source,
    Statistic,
    Tensor,
    Value,
    Vector,
)
from hotloop._graph.window import Window

ALIGNMENT = 16


@dataclass(frozen=True)
class Op:
    """An op writes the values in its field `output` or `outputs`, and reads those in the others."""

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        return tuple(self._values(written=False))

    @cached_property
    def writes(self) -> tuple[Value, ...]:
        return tuple(self._values(written=True))

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """Those it reads, and then those it writes."""
        return tuple(value for value in (*self.reads, *self.writes) if isinstance(value, Tensor))

    @cached_property
    def is_plain(self) -> bool:
        """Whether it works on one flat row at a time: no images, and nothing of the whole batch."""
        producer = unfused(self)
        return not (
            isinstance(producer, Windowed | Reorder | Reduce)
            or (isinstance(producer, Gather) and producer.augment)
            or any(
                isinstance(value, Statistic | PartialSums) for value in (*self.reads, *self.writes)
            )
            or any(tensor.pixels > 1 for tensor in (*self.tensors, *producer.tensors))
        )

    def _values(self, written: bool) -> Iterator[Value]:
        for field in fields(self):
            if field.name.startswith("output") == written:
                content = getattr(self, field.name)
                for item in content if isinstance(content, tuple) else (content,):
                    if isinstance(item, Value):
                        yield item


@dataclass(frozen=True)
class Gather(Op):
    """The batch's rows of a source, in the order of the shuffle, as real numbers."""

    source: Source
    dtype: str
    output: Tensor
    is_aligned: bool = True  # the array starts at a multiple of `ALIGNMENT` bytes
    augment: tuple[str, ...] = ()  # of `random.AUGMENTATIONS`


@dataclass(frozen=True)
class Scatter(Op):
    """Copies the batch to its place in `Source.RESULTS`."""

    input: Tensor


@dataclass(frozen=True)
class Map(Op):
    """A formula applied to each element. A vector gives one value for each column.

    `derivatives[i]` maps (*inputs, *outputs, gradient by outputs[0]) to the gradient by inputs[i].
    """

    formula: Formula
    inputs: tuple[Operand, ...]
    outputs: tuple[Tensor | PartialSums, ...]
    derivatives: tuple[Formula, ...] = ()


@dataclass(frozen=True)
class Reduce(Op):
    """A formula for each column, on (the inputs' rows * pixels, each input's sum, *vectors).

    With `has_moments`, its one input gives its mean and its biased variance instead of its sum,
    and its first output is that mean.

    `derivative` is such a formula too. Its sums are the gradients by the outputs that a map has
    derivatives for, and its vectors are all the outputs. It gives the gradients by the trained
    vectors, and then a and b: through the moments, x's gradient is a + b * (x - mean).
    """

    formula: Formula
    inputs: tuple[Tensor | PartialSums, ...]
    vectors: tuple[Vector, ...]
    outputs: tuple[Vector | Gradient, ...]
    has_moments: bool = False
    derivative: Formula | None = None

    @property
    def width(self) -> int:
        first = self.inputs[0] if self.inputs else self.vectors[0]
        return first.size if isinstance(first, Parameter) else first.width


@dataclass(frozen=True)
class Reorder(Op):
    """The same values, from an image to a flat vector for each row, or back."""

    input: Tensor
    output: Tensor


@dataclass(frozen=True)
class Vec4Map(Op):
    """A formula from a run of four columns of each input to the same run of the output.

    `derivative` maps (four of the input, four of the output's gradient) to the input's gradient.
    """

    formula: Formula
    inputs: tuple[Tensor, ...]
    output: Tensor
    derivative: Formula | None = None


@dataclass(frozen=True)
class Dense(Op):
    """input @ weight.T, where the input may be a flattened image."""

    input: Tensor
    weight: Parameter
    output: Tensor


@dataclass(frozen=True)
class DenseInputGradient(Op):
    """grad @ weight"""

    grad: Tensor
    weight: Parameter
    output: Tensor


@dataclass(frozen=True)
class DenseWeightGradient(Op):
    """grad.T @ input"""

    input: Tensor
    grad: Tensor
    output: Gradient


@dataclass(frozen=True)
class BiasGradient(Op):
    """The sum of the rows."""

    grad: Tensor
    output: Gradient


@dataclass(frozen=True)
class Convolve(Op):
    """Each window of the input, with zeros outside the image, times the weight."""

    input: Tensor
    weight: Parameter
    window: Window
    output: Tensor


@dataclass(frozen=True)
class ConvolveInputGradient(Op):
    grad: Tensor
    weight: Parameter
    window: Window
    output: Tensor


@dataclass(frozen=True)
class ConvolveWeightGradient(Op):
    input: Tensor
    grad: Tensor
    window: Window
    output: Gradient


@dataclass(frozen=True)
class MaxPool(Op):
    """The value x of each window for which formula(x, *vectors) is largest, and the tap of that x.

    The last NaN wins, or else the first of equals.
    """

    input: Tensor
    window: Window
    output: Tensor
    output_choices: Tensor | None
    formula: Formula = IDENTITY
    vectors: tuple[Vector, ...] = ()


@dataclass(frozen=True)
class MaxPoolGradient(Op):
    grad: Tensor
    choices: Tensor
    window: Window
    output: Tensor


@dataclass(frozen=True)
class AveragePool(Op):
    """The mean of formula(x, *vectors) over each window."""

    input: Tensor
    window: Window
    counts_padding: bool
    output: Tensor
    formula: Formula = IDENTITY
    vectors: tuple[Vector, ...] = ()


@dataclass(frozen=True)
class AveragePoolGradient(Op):
    grad: Tensor
    window: Window
    counts_padding: bool
    output: Tensor


Matmul = Dense | DenseInputGradient  # of a tensor and a weight
Convolution = Convolve | ConvolveInputGradient
WeightGradient = DenseWeightGradient | ConvolveWeightGradient
GradientOp = WeightGradient | BiasGradient
Pooling = MaxPool | MaxPoolGradient | AveragePool | AveragePoolGradient
Windowed = Convolution | ConvolveWeightGradient | Pooling
Producer = Gather | Reorder | Matmul | Convolution | Pooling  # maps can follow in its kernel


@dataclass(frozen=True)
class Softmax(Op):
    input: Tensor
    output: Tensor


@dataclass(frozen=True)
class SoftmaxGradient(Op):
    probabilities: Tensor
    grad: Tensor
    output: Tensor


@dataclass(frozen=True)
class SumWeights(Op):
    """Computes the batch's weight sum, a weighted mean's divisor. Without it, each row weighs 1."""


@dataclass(frozen=True)
class CrossEntropy(Op):
    """Adds to the batch's loss and hits. `output` is the gradient of the mean by the logits."""

    prediction: Tensor
    target: Tensor
    row_weights: Tensor | None
    class_weights: Parameter | None
    smoothing: float
    output: Tensor | None


@dataclass(frozen=True)
class PointwiseLoss(Op):
    """Like `CrossEntropy`, by a formula from (prediction, target) to (loss, gradient, hit)."""

    formula: Formula
    prediction: Tensor
    target: Tensor
    row_weights: Tensor | None
    mean: bool
    output: Tensor | None


@dataclass(frozen=True)
class Update(Op):
    """One optimizer step on every trained parameter, unless a loss has not been finite.

    `coefficients` runs once, in float64, on (step, *settings). `rule` maps (weight, gradient,
    is_bias, *state, *coefficients) to (overflowed, weight, *state).
    """

    coefficients: Formula
    rule: Formula

    @property
    def state_size(self) -> int:
        return len(self.rule.results) - 2


@dataclass(frozen=True)
class Advance(Op):
    """Ends a stage: records the batch's metrics and moves to the next batch.

    `draws` moves on to new random masks. `steps` counts an optimizer step; such a stage stays at
    the first batch whose loss was not finite.
    """

    draws: bool = False
    steps: bool = False


@dataclass(frozen=True)
class Fused(Op):
    """A producer whose result goes through `epilogue`, as its first input, instead of to memory."""

    producer: Producer
    epilogue: Map

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        return self.producer.reads + self.epilogue.inputs[1:]

    @cached_property
    def writes(self) -> tuple[Value, ...]:
        return self.epilogue.outputs + self.producer.writes[1:]


@dataclass(frozen=True)
class Graph:
    """Named lists of ops, each run as a whole. A stage may read what an earlier one wrote.

    The caller may read the tensors in `kept` afterwards. Gradients reach the model's storage only
    with `keeps_gradients`; otherwise a backend may hand them straight to the update. A stage
    without an `Advance` stays on its first batch, and reports no metrics.
    """

    stages: Mapping[str, tuple[Op, ...]]
    kept: frozenset[Tensor] = frozenset()
    keeps_gradients: bool = True

    @property
    def ops(self) -> list[Op]:
        return [op for stage in self.stages.values() for op in stage]

    @property
    def lasting(self) -> frozenset[Value]:
        """The values that must outlive the stage that wrote them."""
        values: set[Value] = set(self.kept)
        for stage in self.stages.values():
            written = {value for op in stage for value in op.writes}
            values.update(
                value
                for op in stage
                for value in op.reads
                if isinstance(value, Tensor | Statistic) and value not in written
            )
        return frozenset(values)

    @property
    def flops_per_row(self) -> int:
        """The arithmetic in the matmuls and convolutions, which is nearly all of it."""
        return sum(map(_flops, map(unfused, self.ops)))


def _flops(op: Op) -> int:
    if not isinstance(op, Matmul | Convolution | WeightGradient):
        return 0
    weight = op.output.parameter if isinstance(op, WeightGradient) else op.weight
    return 2 * weight.size * (op.window.outputs if isinstance(op, Windowed) else 1)


def needs_only_parameters(op: Op) -> bool:
    return isinstance(op, Reduce) and all(isinstance(value, Parameter) for value in op.reads)


def unfused(op: Op) -> Op:
    return op.producer if isinstance(op, Fused) else op


def op_name(op: Op) -> str:
    """How `explain` shows an op."""
    if isinstance(op, Fused):
        sums = "+PartialSums" * any(isinstance(value, PartialSums) for value in op.writes)
        return f"{op_name(op.producer)}{'+Map' * bool(op.epilogue.formula.steps)}{sums}"
    values = [value.parameter if isinstance(value, Gradient) else value for value in op.writes]
    names = [v.name for v in dict.fromkeys((*op.reads, *values)) if isinstance(v, Parameter)]
    names += [op.source.name.lower()] if isinstance(op, Gather) else []
    return type(op).__name__ + (f"({', '.join(names)})" if names else "")
