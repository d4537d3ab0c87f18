"""An ONNX file in the making: its nodes and its arrays, which are known by their names."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from hotloop._errors import FileError
from hotloop._files import PathLike, write_atomically
from hotloop._graph.traced.nodes import Shape
from hotloop._version import __version__

# Old enough for most runtimes.
_OPSET, _IR_VERSION = 17, 8
_ML_DOMAIN, _ML_OPSET, _ML_KINDS = "ai.onnx.ml", 2, {"LabelEncoder"}
_LARGEST_FILE = 2**31 - 1  # that a protocol buffer can be
_BYTES_OF_A_NODE = 256  # about
_ROWS = "rows"
_TYPES = {"float32": 1, "int64": 7, "str": 8, "float64": 11}  # onnx.TensorProto's


class _Node(NamedTuple):
    kind: str
    inputs: Sequence[str]
    attributes: Mapping[str, Any]


class _End(NamedTuple):
    name: str
    shape: Shape
    dtype: DTypeLike


class OnnxFile:
    """`outputs` are the names that its outputs will have, which nothing else may take."""

    def __init__(self, outputs: Sequence[str]) -> None:
        self._taken = {""}
        self._output_names = [self._unique(name) for name in outputs]
        self._inputs: list[_End] = []
        self._outputs: list[_End] = []
        self._nodes: dict[str, _Node] = {}
        self._arrays: dict[str, NDArray[Any]] = {}
        self._numbers: dict[tuple[str, bytes], str] = {}

    def _unique(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def input(self, name: str, shape: Shape, dtype: DTypeLike = np.float32) -> str:
        self._inputs.append(_End(self._unique(name), shape, dtype))
        return self._inputs[-1].name

    def output(self, value: str, shape: Shape, dtype: DTypeLike = np.float32) -> None:
        name = self._output_names[len(self._outputs)]
        self._nodes[name] = _Node("Identity", [value], {})
        self._outputs.append(_End(name, shape, dtype))

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = self._unique(f"{kind.lower()}_{len(self._nodes)}")
        self._nodes[name] = _Node(kind, inputs, attributes)
        return name

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.node("Cast", value, to=_TYPES[np.dtype(dtype).name])

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        with np.errstate(over="ignore"):  # to infinity, as in a kernel
            array = np.asarray(values, dtype)
        key = array.dtype.name, b"" if array.ndim else array.tobytes()
        if array.ndim or key not in self._numbers:
            self._numbers[key] = self.array(f"constant_{len(self._arrays)}", array)
        return self._numbers[key]

    def integers(self, values: ArrayLike) -> str:
        return self.constant(values, np.int64)

    def array(self, name: str, values: NDArray[Any]) -> str:
        self._arrays[name := self._unique(name)] = values
        return name

    def write(self, path: PathLike, metadata: Mapping[str, str] | None = None) -> None:
        """Without what no output needs."""
        from onnx import helper, numpy_helper

        needed = {end.name for end in self._outputs}
        for name, node in reversed(self._nodes.items()):
            needed.update(node.inputs if name in needed else ())
        arrays = {name: array for name, array in self._arrays.items() if name in needed}
        nbytes = sum(array.nbytes for array in arrays.values()) + _BYTES_OF_A_NODE * len(needed)
        if nbytes > _LARGEST_FILE - (1 << 20):
            raise FileError(f"cannot write {path}: an ONNX file holds at most 2 GB of weights")

        def described(end: _End) -> Any:
            shape = [_ROWS if size is None else size for size in end.shape]
            return helper.make_tensor_value_info(end.name, _TYPES[np.dtype(end.dtype).name], shape)

        nodes = [
            helper.make_node(
                node.kind,
                node.inputs,
                [name],
                name,
                domain=_ML_DOMAIN if node.kind in _ML_KINDS else None,
                **node.attributes,
            )
            for name, node in self._nodes.items()
            if name in needed
        ]
        opsets = {"": _OPSET} | {node.domain: _ML_OPSET for node in nodes if node.domain}
        graph = helper.make_graph(
            nodes,
            "hotloop",
            list(map(described, self._inputs)),
            list(map(described, self._outputs)),
            [numpy_helper.from_array(array, name) for name, array in arrays.items()],
        )
        model = helper.make_model(
            graph,
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid(*each) for each in opsets.items()],
            producer_name="hotloop",
            producer_version=__version__,
        )
        helper.set_model_props(model, dict(metadata or {}))
        write_atomically(path, model.SerializeToString())
