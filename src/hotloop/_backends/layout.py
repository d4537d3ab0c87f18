"""Where each parameter lies in a model's flat buffers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.memory import round_up
from hotloop._backends.view import View
from hotloop._graph.values import Parameter, Role

# In elements. No cache line or vector holds parts of two parameters.
_ALIGNMENT = 64
# The fields of a `Placement`, after its offset.
Arrangement = tuple[int, int, int, int]


@dataclass(frozen=True)
class Placement:
    """A weight (outputs, inputs) stored as [outputs / panel][inputs][panel], padded with zeros.

    A vector is a weight with one input. The inputs go tap by tap, with room for `channels` in each.
    """

    offset: int
    outputs: int
    inputs: int
    panel: int
    channels: int

    @property
    def size(self) -> int:
        return self.outputs * self.inputs

    def panels(self, flat: NDArray[Any]) -> NDArray[Any]:
        """A view of `flat` that is indexed [panel][output in the panel][input]."""
        stored = flat[self.offset : self.offset + self.size]
        return stored.reshape(-1, self.inputs, self.panel).transpose(0, 2, 1)

    def values(self, parameter: Parameter, padded: NDArray[Any]) -> NDArray[Any]:
        """A view of an array of (outputs, inputs), without padding: [output][channel][tap]."""
        outputs, taps = parameter.outputs, parameter.taps
        by_tap = padded[:outputs, : taps * self.channels].reshape(outputs, taps, self.channels)
        return by_tap[:, :, : parameter.channels].transpose(0, 2, 1)

    def offsets(self, parameter: Parameter) -> NDArray[np.int64]:
        """Of each of its values, in C order, from the placement's own offset."""
        own = replace(self, offset=0).panels(np.arange(self.size))
        return self.values(parameter, own.reshape(self.outputs, self.inputs)).ravel()

    def pieces(self, parameter: Parameter, flat: View, array: View) -> list[tuple[View, View]]:
        """Where the whole panels and the rest lie in `flat`, and in a contiguous `array`."""
        outputs, inner = parameter.outputs, (parameter.channels, parameter.taps)
        strides = (self.inputs * self.panel, 1, self.panel, self.channels * self.panel)
        panels, rest = divmod(outputs, self.panel)
        pieces = []
        for first, sizes in ((0, (panels, self.panel)), (outputs - rest, (1, rest))):
            stored = flat.strided((*sizes, *inner), strides, self.offset + first * self.inputs)
            given = array.picked(range(first, first + sizes[0] * sizes[1]))
            pieces.append((stored, given.reshaped(*stored.shape)))
        return pieces


class Layout:
    """Parameters by `Role`. Gradients and optimizer state mirror the weights and the biases.

    Constants lie in a buffer of their own, which belongs to a program.
    """

    def __init__(
        self, parameters: Iterable[Parameter], arrange: Callable[[Parameter], Arrangement]
    ) -> None:
        self.placements: dict[Parameter, Placement] = {}
        self._arrange = arrange
        parameters = list(parameters)
        offset, ends = 0, {}
        for role in Role:
            offset = 0 if role is Role.CONSTANT else offset
            for parameter in (p for p in parameters if p.role == role):
                self.placements[parameter] = Placement(offset, *arrange(parameter))
                offset += round_up(self.placements[parameter].size, _ALIGNMENT)
            ends[role] = offset
        self.trained_size = ends[Role.BIAS]
        self.size = ends[Role.RUNNING]
        self.constant_size = ends[Role.CONSTANT]

    def including(self, constants: Iterable[Parameter]) -> "Layout":
        return Layout([*self.placements, *constants], self._arrange)

    def spans(self, parameters: Iterable[Parameter]) -> list[range]:
        """The fewest ranges of the buffer that hold just these parameters, with their padding."""
        spans: list[range] = []
        for placement in sorted((self.placements[p] for p in parameters), key=lambda p: p.offset):
            start = placement.offset
            end = start + round_up(placement.size, _ALIGNMENT)
            spans.append(
                range(spans.pop().start if spans and spans[-1].stop == start else start, end)
            )
        return spans

    def pack(
        self,
        arrays: Mapping[str, NDArray[Any]],
        flat: NDArray[Any],
        among: Iterable[Parameter] | None = None,
    ) -> None:
        """Write the named parameters into `flat`."""
        for parameter in self.placements if among is None else among:
            if parameter.name in arrays:
                placement = self.placements[parameter]
                padded = np.zeros((placement.outputs, placement.inputs), flat.dtype)
                values = placement.values(parameter, padded)
                values[:] = arrays[parameter.name].reshape(values.shape)
                placement.panels(flat)[:] = padded.reshape(-1, placement.panel, placement.inputs)

    def unpack(
        self, flat: NDArray[Any], parameters: Iterable[Parameter]
    ) -> dict[str, NDArray[Any]]:
        """Copies, by name."""
        arrays = {}
        for parameter in parameters:
            placement = self.placements[parameter]
            padded = placement.panels(flat).reshape(placement.outputs, placement.inputs)
            values = placement.values(parameter, padded)
            arrays[parameter.name] = values.copy().reshape(parameter.shape)
        return arrays
