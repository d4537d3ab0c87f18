"""One call of a function in a header, and the kernel that wraps it. It needs no GPU."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.limits import THREADS, Limits
from hotloop._backends.view import View
from hotloop._graph.formula import Formula

MOST_BLOCKS = 2**31 - 1
ELEMENT_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    **{name: name for name in ("uint8", "uint32", "int64", "uint64")},
    "float16": "Float16",
    "bfloat16": "Bfloat16",
    "float32": "float",
    "float64": "double",
}


class Function(NamedTuple):
    """A formula as an argument, which computes in the type `kind`."""

    formula: Formula
    kind: str = "Real"


class Pointer(NamedTuple):
    element: np.dtype[Any]


class Struct(NamedTuple):
    name: str
    members: tuple[Any, ...]


class Specialisation(NamedTuple):
    """All that a kernel's code depends on."""

    header: str
    function: str
    template: tuple[Hashable, ...]
    real: np.dtype[Any]
    kinds: tuple[Hashable, ...]  # of the arguments
    most_threads: int
    blocks_a_multiprocessor: int  # which limits its registers

    @property
    def name(self) -> str:
        return f"hotloop_{self.function}"

    def source(self, limits: Limits) -> str:
        parameters: list[str] = []
        arguments = [_expression(kind, parameters) for kind in self.kinds]
        bounds = f"{self.most_threads}, {self.blocks_a_multiprocessor}"
        head = (
            f'extern "C" __global__ __launch_bounds__({bounds})\n'
            f"void {self.name}({', '.join(parameters)})"
        )
        body = [
            "follow_previous_kernel();",
            f"{emitter.call(self.function, self.template, *arguments)};",
        ]
        preamble = emitter.preamble(self.real.name, limits, THREADS, True, emitter.StepSizes())
        return "\n".join([preamble, f'#include "{self.header}"', emitter.braced(head, body), ""])


def _expression(kind: Any, parameters: list[str]) -> str:
    """Adds the kernel's parameters that it is made of."""
    if isinstance(kind, Function):
        names = [f"x{index}" for index in range(kind.formula.arity)]
        lines = emitter.statements(kind.formula, names, ["const auto y"], kind.kind)
        return emitter.function(", ".join(f"{kind.kind} {x}" for x in names), [*lines, "return y;"])
    if isinstance(kind, Struct):
        return f"{kind.name}{{{', '.join(_expression(each, parameters) for each in kind.members)}}}"
    name = f"a{len(parameters)}"
    declared = f"{ELEMENT_TYPES[kind.element.name]}*" if isinstance(kind, Pointer) else kind
    parameters.append(f"{declared} {name}")
    return name


@dataclass(slots=True)
class Call:
    """An argument is a `View`, a whole or a real number, a `Function`, or a `Struct` of those."""

    header: str
    function: str
    template: tuple[Hashable, ...]
    real: np.dtype[Any]
    arguments: tuple[Any, ...]
    blocks: int
    shared_bytes: int = 0
    threads: int = THREADS
    most_threads: int = THREADS
    blocks_a_multiprocessor: int = 1

    def split(self) -> tuple[Specialisation, list[int | float]]:
        """What is compiled, and the values that are passed at run time."""
        values: list[int | float] = []
        kinds = tuple([_kind(argument, values) for argument in self.arguments])
        bounds = self.most_threads, self.blocks_a_multiprocessor
        fixed = Specialisation(self.header, self.function, self.template, self.real, kinds, *bounds)
        return fixed, values


def _kind(argument: Any, values: list[int | float]) -> Hashable:
    if isinstance(argument, View):
        values.append(argument.address)
        return Pointer(argument.dtype)
    if isinstance(argument, int | float):
        values.append(argument)
        return "int64" if isinstance(argument, int) else "double"
    if isinstance(argument, Struct):
        return Struct(argument.name, tuple([_kind(each, values) for each in argument.members]))
    assert isinstance(argument, Function)
    return argument


def null(dtype: Any) -> View:
    return View(0, (), (), np.dtype(dtype), None)
