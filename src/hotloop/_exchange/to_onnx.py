"""A traced function as ONNX nodes, in float32 and for any number of rows."""

import math
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._errors import InputError
from hotloop._exchange.onnx_arrays import Array, library_for
from hotloop._exchange.onnx_emitter import Emitter
from hotloop._exchange.onnx_file import OnnxFile
from hotloop._graph import grid as grids
from hotloop._graph.expr import equal, floor, where
from hotloop._graph.traced import operations as op
from hotloop._graph.traced.building import in_steps, number_in
from hotloop._graph.traced.nodes import Function, Node, Shape, reachable
from hotloop._graph.window import Axis, Window

Weights = Mapping[str, NDArray[Any]]

_BEFORE_THE_START = -(2**62)
# A sample is never 0 or 1, whose logarithms are taken.
_SAMPLE_RANGE = {"low": 2.0**-24, "high": 1 - 2.0**-24}


def file_of(function: Function, weights: Weights, has_several_inputs: bool) -> OnnxFile:
    packing = function.packing
    numbered = [f"output_{index}" for index in range(len(function.outputs))]
    file = OnnxFile(packing if isinstance(packing, tuple) else numbered if packing else ["output"])
    inputs = [
        file.input(f"input_{index}" if has_several_inputs else "input", node.shape)
        for index, node in enumerate(function.inputs)
    ]
    for node, value in zip(function.outputs, call(file, function, weights, inputs), strict=True):
        file.output(value, node.shape)
    return file


def call(file: OnnxFile, function: Function, weights: Weights, inputs: Sequence[str]) -> list[str]:
    """Adds its nodes to `file`, and returns its outputs."""
    return _Writer(file, weights, dict(zip(function.inputs, inputs, strict=True))).values(
        function.outputs
    )


class _Writer:
    def __init__(self, file: OnnxFile, weights: Weights, inputs: dict[Node, str]) -> None:
        self._file, self._weights, self._emitter = file, weights, Emitter(file)
        self._values = inputs
        self._first_input = next(iter(inputs.values()))
        self._stored: dict[Any, str] = {}

    def values(self, roots: Sequence[Node]) -> list[str]:
        for node in reachable(roots, self._values):
            self._values[node] = self._write(node, *(self._values[each] for each in node.operands))
        return [self._values[root] for root in roots]

    def _write(self, node: Node, *operands: str) -> str:
        file = self._file
        match operation := node.operation:
            case op.Weight() | op.Constant():
                if operation not in self._stored:
                    self._stored[operation] = self._array(operation)
                return self._stored[operation]
            case op.BatchSize():
                return file.cast(file.node("Squeeze", self._rows), np.float32)
            case op.Sample():
                return self._sample(operation)
            case op.Map():
                return self._map(node, operation.primitive, operands)
            case op.Broadcast():
                return file.node("Expand", *operands, self._shape(node.shape))
            case op.Reshape():  # where 0 keeps the batch
                return file.node("Reshape", *operands, file.integers([n or 0 for n in node.shape]))
            case op.Transpose():
                order = {"perm": operation.axes} if operation.axes else {}
                return file.node("Transpose" if order else "Identity", *operands, **order)
            case op.Slice():
                return self._slice(operation, *operands)
            case op.Concat():
                return file.node("Concat", *operands, axis=operation.axis)
            case op.Reduce():
                return self._reduce(operation, len(node.shape), *operands)
            case op.Dense():
                return self._dense(operation, len(node.shape), *operands)
            case op.Convolution() | op.TransposedConvolution():
                return self._convolution(node)
            case op.Resize():
                return self._resize(node, operation, *operands)
            case op.Pool():
                return self._pool(operation, operation.window(*node.operands), *operands)
            case op.BatchNorm():
                return self._batch_norm(node, operation, *operands)
            case op.Index():
                return self._checked_ids(operation.count, *operands)
            case op.Lookup():
                return self._lookup(*operands)
            case op.HashGrid():
                return self._grid(node, *operands)
            case op.Softmax():
                return file.node("Softmax", *operands, axis=-1)
        return self.values([in_steps(node)])[0]

    def _array(self, operation: op.Weight | op.Constant) -> str:
        if isinstance(operation, op.Constant):
            return self._file.constant(operation.values.array)
        with np.errstate(over="ignore"):
            weight = np.asarray(self._weights[operation.name], np.float32)
        if not np.isfinite(weight).all():
            raise InputError(f"ONNX is written in float32, which cannot hold {operation.name}")
        return self._file.array(operation.name, weight)

    @cached_property
    def _rows(self) -> str:
        """A list of one number."""
        return self._file.node("Shape", self._first_input, start=0, end=1)

    def _shape(self, shape: Shape) -> str:
        sizes = self._file.integers([size for size in shape if size is not None])
        return self._file.node("Concat", self._rows, sizes, axis=0) if None in shape else sizes

    def _sample(self, operation: op.Sample) -> str:
        file, probability = self._file, operation.zero_probability
        zeros = file.node("ConstantOfShape", self._shape(operation.shape))
        # ONNX Runtime's own seeds are so close together that two samples would be correlated.
        seed = float(1 + zlib.crc32(zeros.encode()) % 2**24)
        uniform = file.node("RandomUniformLike", zeros, seed=seed, **_SAMPLE_RANGE)
        if probability is None:
            return uniform
        return self._emitter.computed(lambda value: value >= probability, uniform)

    def _map(self, node: Node, primitive: str, operands: Sequence[str]) -> str:
        first, *others = node.operands
        if primitive == "leaky_relu" and (slope := number_in(others[0])) is not None:
            return self._file.node("LeakyRelu", operands[0], alpha=slope)
        if primitive == "add" and _is_bias(first, others[0]):
            return self._convolution(first, self._values[others[0].operands[0]])
        return self._emitter.primitive(primitive, operands)

    def _slice(self, operation: op.Slice, x: str) -> str:
        file, axis, indices = self._file, operation.axis, operation.indices
        if not isinstance(indices, range):
            return file.node("Gather", x, file.integers(indices), axis=axis)
        step = indices.step if len(indices) > 1 else 1
        stop = indices[-1] + (1 if step > 0 else -1)
        numbers = indices[0], _BEFORE_THE_START if stop < 0 else stop, axis, step
        return file.node("Slice", x, *(file.integers([number]) for number in numbers))

    def _reduce(self, operation: op.Reduce, rank: int, x: str) -> str:
        file, axes = self._file, operation.axes
        if operation.kind == "sum":
            return file.node("ReduceSum", x, file.integers(axes))
        if operation == op.Reduce("mean", (2, 3)) and rank == 4:
            return file.node("GlobalAveragePool", x)
        return file.node(f"Reduce{operation.kind.title()}", x, axes=axes)

    def _dense(self, operation: op.Dense, rank: int, x: str, weight: str, *bias: str) -> str:
        node = self._file.node
        if rank == 2:
            return node("Gemm", x, weight, *bias, transB=int(operation.transposes))
        y = node("MatMul", x, node("Transpose", weight) if operation.transposes else weight)
        return node("Add", y, *bias) if bias else y

    def _convolution(self, node: Node, *bias: str) -> str:
        operation = node.operation
        assert isinstance(operation, op.Convolution | op.TransposedConvolution)
        operands, window = self.values(node.operands), operation.window(*node.operands)
        sizes = _attributes(window) | {"dilations": list(operation.dilation)}
        if len(node.shape) == 3:
            sizes = {key: values[1::2] for key, values in sizes.items()}
        if isinstance(operation, op.Convolution):
            return self._file.node("Conv", *operands, *bias, group=operation.groups, **sizes)
        # Runtimes refuse an `output_padding` that is not less than the stride, so it comes off the
        # padding after the image. What is left of it is a margin of zeros.
        cuts = [
            p - extra for p, extra in zip(operation.padding, operation.output_padding, strict=True)
        ]
        sizes["pads"] = [*operation.padding, *(max(0, cut) for cut in cuts)]
        margins = [max(0, -cut) for cut in cuts]
        if all(margin < step for margin, step in zip(margins, operation.stride, strict=True)):
            sizes["output_padding"] = margins
            return self._file.node(
                "ConvTranspose", *operands, *bias, group=operation.groups, **sizes
            )
        y = self._file.node("ConvTranspose", *operands, group=operation.groups, **sizes)
        y = self._file.node("Pad", y, self._file.integers([*[0] * 6, *margins]))
        for vector in bias:
            y = self._file.node(
                "Add", y, self._file.node("Reshape", vector, self._file.integers([-1, 1, 1]))
            )
        return y

    def _resize(self, node: Node, operation: op.Resize, x: str) -> str:
        if operation.mode == "nearest":  # a new pixel's centre is never near a tie
            options = {"mode": "nearest", "coordinate_transformation_mode": "half_pixel"}
        else:
            rule = "align_corners" if operation.align_corners else "half_pixel"
            options = {"mode": "linear", "coordinate_transformation_mode": rule}
        return self._file.node("Resize", x, "", "", self._shape(node.shape), **options)

    def _pool(self, operation: op.Pool, window: Window, x: str) -> str:
        """Runtimes disagree on `ceil_mode`, so a window that hangs over the edge gets padding."""
        file, counts = self._file, int(operation.counts_padding)
        if operation.kind == "max":
            return file.node("MaxPool", x, **_attributes(window))
        means = file.node("AveragePool", x, count_include_pad=counts, **_attributes(window))
        down, across = map(_without_overhang, (window.y, window.x))
        for factors in (down[:, None], across) if counts else ():
            means = file.node("Mul", means, file.constant(factors)) if factors.max() > 1 else means
        return means

    def _batch_norm(self, node: Node, operation: op.BatchNorm, x: str, *vectors: str) -> str:
        file, (weight, bias, *statistics) = self._file, vectors
        if operation.training:  # as a user's layer may ask for, in any mode
            axes = [0, *range(2, len(node.shape))]
            centred = file.node("Sub", x, mean := file.node("ReduceMean", x, axes=axes))
            variance = file.node("ReduceMean", file.node("Mul", centred, centred), axes=axes)
            statistics = [file.node("Reshape", v, file.integers([-1])) for v in (mean, variance)]
        return file.node("BatchNormalization", x, weight, bias, *statistics, epsilon=operation.eps)

    def _checked_ids(self, count: int, ids: str) -> str:
        """A file cannot raise an error, so a bad one becomes NaN."""
        return self._emitter.computed(
            lambda i: where((i < 0) + (i >= count) + (floor(i) < i), math.nan, i), ids
        )

    def _lookup(self, table: str, ids: str) -> str:
        file, computed = self._file, self._emitter.computed
        valid = computed(lambda i: where(equal(i, i), i, 0), ids)
        rows = file.node("Gather", table, file.cast(valid, np.int64))
        by_row = file.node("Unsqueeze", ids, file.integers([-1]))
        return computed(lambda i, value: where(equal(i, i), value, i), by_row, rows)

    @cached_property
    def _library(self) -> grids.ArrayLibrary:
        return library_for(self._file)

    def _grid(self, node: Node, x: str, table: str) -> str:
        file, grid = self._file, op.grid_of(node)
        points = Array(file, x, np.float32).astype(np.float64)
        coordinates = [points.taken([axis], axis=-1) for axis in range(grid.dimensions)]
        terms = []
        for entries, weights in grids.corners(grid, coordinates, self._library):
            factors = file.node("Unsqueeze", weights.astype(np.float32).name, file.integers([-1]))
            terms.append(file.node("Mul", file.node("Gather", table, entries.name), factors))
        shape = file.integers([size or 0 for size in node.shape])
        return file.node("Reshape", file.node("Sum", *terms), shape)


def _is_bias(x: Node, term: Node) -> bool:
    """Whether `term` is a stored vector for the channels of a convolution."""
    is_convolved = isinstance(x.operation, op.Convolution | op.TransposedConvolution)
    if not (is_convolved and isinstance(term.operation, op.Reshape)):
        return False
    (vector,), channels = term.operands, x.shape[1]
    is_vector = vector.operation.is_stored and vector.shape == (channels,)
    return is_vector and term.shape == (channels, *[1] * len(x.shape[2:]))


def _attributes(window: Window) -> dict[str, list[int]]:
    axes = window.y, window.x
    return {
        "kernel_shape": [axis.kernel for axis in axes],
        "strides": [axis.stride for axis in axes],
        "pads": [*(axis.padding for axis in axes), *map(_padding_after, axes)],
    }


def _padding_after(axis: Axis) -> int:
    return max(0, axis.place(axis.outputs - 1, axis.kernel - 1) + 1 - axis.size)


def _without_overhang(axis: Axis) -> NDArray[np.float64]:
    """For each window, what turns a mean of all taps into that of those within the padding."""
    factors = np.ones(axis.outputs)
    factors[-1] = axis.kernel / axis.divisor(axis.outputs - 1, True)  # only the last can hang over
    return factors
