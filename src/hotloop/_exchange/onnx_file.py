"""Layers and their weights as an ONNX file, in evaluation mode and in float32."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper, numpy_helper

from hotloop import nn
from hotloop._errors import FileError
from hotloop._files import PathLike, write_atomically
from hotloop._graph.window import Axis, Window
from hotloop._version import __version__
from hotloop.nn._layer import Shape, shape_after
from hotloop.nn._normalization import QUATERNION_EPSILON
from hotloop.nn._pooling import Pooling

# Old enough for most runtimes. GELU and SiLU are spelled out, since theirs came later.
_OPSET, _IR_VERSION = 17, 8
_LARGEST_FILE = 2**31 - 1  # that a protocol buffer can be
_INPUT, _ROWS = "input", "rows"
_SINGLE_NODES = {
    nn.Flatten: "Flatten",
    nn.ReLU: "Relu",
    nn.Sigmoid: "Sigmoid",
    nn.Softmax: "Softmax",
    nn.Tanh: "Tanh",
}
Weights = Mapping[str, NDArray[Any]]


class OnnxFile:
    """Each method goes on from the result so far."""

    def __init__(self, input_shape: Shape, input_type: Any = np.float32) -> None:
        self._input_type, self._output_type = input_type, np.float32
        self._input_shape = self._shape = input_shape
        self._result = _INPUT
        self._nodes: list[Any] = []
        self._constants: dict[str, NDArray[Any]] = {}

    def through(self, layers: Sequence[nn.Layer], weights: Weights, prefix: str = "") -> Self:
        for index, layer in enumerate(layers):
            shape = shape_after(layer, self._shape)
            self._result = self._layer(layer, self._result, weights, f"{prefix}{index}.")
            self._shape = shape
        return self

    def clipped(self, low: ArrayLike, high: ArrayLike, result: Any = np.float32) -> Self:
        return self._in_float64([("Max", low), ("Min", high)], result)

    def drawn_in(self, low: ArrayLike, high: ArrayLike, margin: ArrayLike) -> Self:
        """In float64: beyond `low` and `high`, it goes on as margin * log1p(distance / margin)."""
        node, x = self._node, self._result
        scale, one = (self._constant(each, np.float64) for each in (margin, 1))
        usual = self.clipped(low, high, np.float64)._result
        excess = node("Div", node("Sub", x, usual), scale)
        logarithm = node(
            "Mul", node("Sign", excess), node("Log", node("Add", node("Abs", excess), one))
        )
        self._result = node("Add", usual, node("Mul", logarithm, scale))
        return self

    def standardised(self, mean: ArrayLike, std: ArrayLike) -> Self:
        return self._in_float64([("Sub", mean), ("Div", std)])

    def restored(self, mean: ArrayLike, std: ArrayLike, output_type: Any) -> Self:
        self._output_type = output_type
        return self._in_float64([("Mul", std), ("Add", mean)], output_type)

    def asinh(self) -> Self:
        self._result = self._node("Asinh", self._result)
        return self

    def _in_float64(self, steps: list[tuple[str, ArrayLike]], result: Any = np.float32) -> Self:
        """So that a large offset costs no digits."""
        x = self._node("Cast", self._result, to=TensorProto.DOUBLE)
        for kind, values in steps:
            x = self._node(kind, x, self._constant(np.reshape(values, self._shape), np.float64))
        self._result = self._node("Cast", x, to=_onnx_type(result))
        return self

    def write(self, path: PathLike, output: str, metadata: Mapping[str, str] | None = None) -> None:
        if sum(each.nbytes for each in self._constants.values()) > _LARGEST_FILE - (1 << 20):
            raise FileError(f"cannot write {path}: an ONNX file holds at most 2 GB of weights")
        ends = [
            [helper.make_tensor_value_info(name, _onnx_type(dtype), [_ROWS, *shape])]
            for name, shape, dtype in (
                (_INPUT, self._input_shape, self._input_type),
                (output, self._shape, self._output_type),
            )
        ]
        graph = helper.make_graph(
            [*self._nodes, helper.make_node("Identity", [self._result], [output])],
            "hotloop",
            *ends,
            [numpy_helper.from_array(array, name) for name, array in self._constants.items()],
        )
        model = helper.make_model(
            graph,
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", _OPSET)],
            producer_name="hotloop",
            producer_version=__version__,
        )
        helper.set_model_props(model, dict(metadata or {}))
        write_atomically(path, model.SerializeToString())

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind.lower()}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def _constant(self, values: ArrayLike, dtype: Any = np.float32, name: str = "") -> str:
        name = name or f"constant_{len(self._constants)}"
        self._constants[name] = np.asarray(values, dtype)
        return name

    def _layer(self, layer: nn.Layer, x: str, weights: Weights, scope: str) -> str:
        node, constant, shape = self._node, self._constant, self._shape
        names = (scope + name for name in ("weight", "bias", "running_mean", "running_var"))
        own = [constant(weights[name], name=name) for name in names if name in weights]
        match layer:
            case nn.Dense():
                return node("Gemm", x, *own, transB=1)
            case nn.Conv2d():
                window = layer._window(shape)
                return node("Conv", x, *own, dilations=layer.dilation, **_attributes(window))
            case nn.BatchNorm():
                return node("BatchNormalization", x, *own, epsilon=layer.eps)
            case Pooling():
                return self._pooling(layer, x)
            case nn.GlobalAvgPool2d():
                return node("Flatten", node("GlobalAveragePool", x))
            case nn.Dropout():
                return x
            case nn.LeakyReLU():
                return node("LeakyRelu", x, alpha=layer.slope)
            case nn.SiLU():
                return node("Mul", x, node("Sigmoid", x))
            case nn.GELU():
                erf = node("Erf", node("Div", x, constant(math.sqrt(2))))
                return node("Mul", node("Mul", x, node("Add", erf, constant(1))), constant(0.5))
            case nn.Normalize():
                mean, std = (_spread(values, shape) for values in (layer.mean, layer.std))
                return node("Mul", node("Sub", x, constant(mean)), constant(1 / std))
            case nn.QuatNorm():
                runs = node("Reshape", x, constant([0, shape[0] // 4, 4], np.int64))
                norms = node("Add", node("ReduceL2", runs, axes=[2]), constant(QUATERNION_EPSILON))
                return node("Flatten", node("Div", runs, norms))
            case nn.Residual():
                terms = []
                for part, layers in (("body", layer.body), ("shortcut", layer.shortcut)):
                    self._result, self._shape = x, shape
                    terms.append(self.through(layers, weights, f"{scope}{part}.")._result)
                return node("Add", *terms)
        return node(_SINGLE_NODES[type(layer)], x)

    def _pooling(self, layer: Pooling, x: str) -> str:
        """Runtimes disagree on `ceil_mode`, so a window that hangs over the edge gets padding."""
        window = layer._window(self._shape)
        if not isinstance(layer, nn.AvgPool2d):
            return self._node("MaxPool", x, **_attributes(window))
        counts = int(layer.count_include_pad)
        means = self._node("AveragePool", x, count_include_pad=counts, **_attributes(window))
        factors = np.outer(*map(_without_overhang, (window.y, window.x)))
        is_off = counts and factors.max() > 1
        return self._node("Mul", means, self._constant(factors)) if is_off else means


def _onnx_type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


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
    return np.array([axis.kernel / axis.divisor(output, True) for output in range(axis.outputs)])


def _spread(values: ArrayLike, shape: Shape) -> NDArray[np.float64]:
    """One for all, for each channel or for each value, so that it broadcasts to `shape`."""
    array = np.asarray(values, np.float64)
    is_by_value = array.size == math.prod(shape)
    return array.reshape(shape if is_by_value else (-1, *[1] * (len(shape) - 1)))
