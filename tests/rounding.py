"""How far rounding may move a result, measured by running the reference again with rounding.

Each such run rounds every tensor a little more coarsely than the device does, and to grids of its
own. So it runs into what the device may: a ReLU or a max pool that decides otherwise, a sum that
cancels, Adam blowing up a gradient that is truly zero. Equal values still round alike, so errors
that do not average out on the device do not here either.
"""

import contextlib
from collections import defaultdict
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np

from hotloop._backends import reference
from hotloop._backends.reference.interpreter import Interpreter
from hotloop._graph import numpy_emitter, ops
from hotloop._graph.emission import is_max
from hotloop._graph.values import Parameter, Tensor


class Bits(NamedTuple):
    """Significant bits."""

    tensors: int  # and the weights as a matmul reads them
    sums: int  # statistics, gradients and losses
    weights: int  # as they are stored


# Two bits fewer than the formats have. A long sum in float32 or float64 loses several more. In
# float64 the reference adds term by term too, and can lose 17 bits on 100,000 equal values.
COARSE_BITS = {
    "float64": Bits(42, 36, 50),
    "float32": Bits(16, 16, 22),
    "tf32": Bits(9, 16, 22),
    "float16": Bits(9, 16, 22),
    "bfloat16": Bits(6, 16, 22),
}
MARGIN = 3
MOST_RUNS = 32


def rounded(values, bits, scale=1.0):
    """To so many significant bits, on a grid that is stretched by `scale`."""
    scaled = np.array(values, np.float64, ndmin=1) * scale
    words, dropped = scaled.view(np.int64), 53 - bits
    words += 1 << (dropped - 1)
    words &= -1 << dropped
    scaled /= scale
    return scaled.reshape(np.shape(values))


def is_exact(op, value):
    """Labels and a pooling's choices are counts, and no device rounds targets or row weights."""
    if isinstance(op, ops.Gather):
        return not op.source.startswith("x")
    return isinstance(op, ops.MaxPool) and value is op.output_choices


def is_activation(op, value):
    return isinstance(value, Tensor) and not isinstance(op, ops.ColumnSum | ops.Moments)


class CoarseInterpreter(Interpreter):
    def __init__(self, bits, run, *arguments):
        super().__init__(*arguments)
        self._bits, self._generator = bits, np.random.default_rng(run)
        self._scales = defaultdict(lambda: self._generator.uniform(1, 2))
        # Values that are equal in theory may differ on a device, if it sums them in another order.
        self._breaks_ties = run % 4 == 3
        self._maxima = set()
        self._multiplies, self._of_ids = False, set()

    def run_batch(self, stage, feed):
        """No device rounds what ids are made of, though a matmul that reads that does."""
        for op in reversed(stage):
            if isinstance(op, ops.Lookup):
                self._of_ids.add(op.ids)
            elif isinstance(op, ops.Map | ops.Take) and self._of_ids.intersection(op.writes):
                self._of_ids.update(op.reads)
        for op in stage:  # a maximum is one of its values, which its gradient tests by equality
            if is_max(op) or (isinstance(op, ops.Take) and self._maxima.issuperset(op.reads)):
                self._maxima.update(op.writes)
        super().run_batch(stage, feed)

    def _round(self, key, values, bits):
        values = rounded(values, bits, self._scales[key])
        if self._breaks_ties:
            values *= 1 + self._generator.uniform(-1, 1, values.shape) * 2.0**-self._bits.weights
        return values

    def _get(self, value, batch):
        values = super()._get(value, batch)
        if self._multiplies and isinstance(value, Parameter):
            return self._round(value, values, self._bits.tensors)
        return values

    def _apply(self, op, batch):
        bits, exact_erf = self._bits, numpy_emitter._OPERATIONS["erf"]
        self._multiplies = isinstance(op, ops.Matmul | ops.Convolution)
        # GELU's tail is 1 + erf, which cancels inside one formula.
        erf = {"erf": lambda x: self._round("erf", exact_erf(x), bits.weights)}
        reads_ids = isinstance(op, ops.Matmul | ops.WeightGradient) and self._of_ids
        operands = {
            value: self._round(value, self.values[value], bits.tensors)
            for value in op.reads
            if reads_ids and value in self._of_ids
        }
        with (
            mock.patch.dict(numpy_emitter._OPERATIONS, erf),
            mock.patch.dict(self.values, operands),
        ):
            results = super()._apply(op, batch) or ()
        if isinstance(op, ops.Update):
            self._parameters[:] = self._round(op, self._parameters, bits.weights)
        return [
            result
            if is_exact(op, value) or value in self._maxima or value in self._of_ids
            else self._round(value, result, bits.tensors if is_activation(op, value) else bits.sums)
            for value, result in zip(op.writes, results, strict=False)
        ]


@contextlib.contextmanager
def interpreted_by(kind, *arguments):
    """For the programs that the reference backend makes meanwhile."""
    with mock.patch.object(reference, "Interpreter", partial(kind, *arguments)):
        yield


def slice_sizes(values):
    """The root mean square of each row, of each column or channel, and of each tap or pixel."""
    values = np.atleast_1d(np.asarray(values, np.float64))
    squares = np.square(values).reshape(*values.shape[:2], *[-1] * (values.ndim > 2))
    axes = set(range(squares.ndim))
    return [np.sqrt(squares.mean(axis=tuple(axes - {axis}))) for axis in sorted(axes)]


def growing_bounds(compute, expected, precision):
    """After each coarse run, a bound for each of the `slice_sizes` of each array's error."""
    bits = COARSE_BITS[precision]

    def levelled(values):
        """A slice that chance has spared gets the array's average."""
        sizes = np.concatenate(slice_sizes(values))
        return np.maximum(sizes, np.sqrt(np.mean(np.square(values))))

    bounds = {name: 2.0**-bits.sums * levelled(values) for name, values in expected.items()}
    for run in range(MOST_RUNS):
        with interpreted_by(CoarseInterpreter, bits, run):
            coarse = compute()
        for name, values in expected.items():
            bounds[name] = np.maximum(bounds[name], MARGIN * levelled(coarse[name] - values))
        yield bounds


def assert_within_rounding(actual, compute, precision):
    """`compute` gives the same named arrays as `actual`, from a new model on the reference backend.

    The bounds only grow, so the runs can end as soon as they hold: mostly after the first.
    """
    expected = compute()
    assert {n: np.shape(v) for n, v in actual.items()} == {
        n: np.shape(v) for n, v in expected.items()
    }
    errors = {name: np.concatenate(slice_sizes(actual[name] - expected[name])) for name in expected}
    for bounds in growing_bounds(compute, expected, precision):
        faulty = [name for name in expected if not np.all(errors[name] <= bounds[name])]
        if not faulty:
            return
    lines = [_describe(name, expected[name], errors[name], bounds[name]) for name in faulty]
    raise AssertionError("\n".join([f"more than rounding in {precision} explains:", *lines]))


def _describe(name, expected, errors, bounds):
    sizes = slice_sizes(expected)
    places = [(axis, index) for axis, each in enumerate(sizes) for index in range(len(each))]
    beyond = np.flatnonzero(~(errors <= bounds))
    worst = beyond[np.argmax(errors[beyond] / (bounds[beyond] + 1e-300))]
    axis, index = places[worst]
    return (
        f"{name} {np.shape(expected)}: {len(beyond)} of {len(places)} slices. At {index} on axis "
        f"{axis}, off by {errors[worst]:.3g} in {sizes[axis][index]:.3g}, "
        f"where {bounds[worst]:.3g} is allowed"
    )
