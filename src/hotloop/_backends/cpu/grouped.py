"""Grouped and depthwise convolution. The lanes of a vector are neighbouring channels of the result.

Of a group, `share` columns of the result each read the same `depth` channels of the source. Forward
those are its outputs and its input's channels, and for the input gradient the other way round.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hotloop._backends.cpu.code import INT64, Code, Pointer, Value
from hotloop._backends.cpu.convolution import outputs_inside
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.pointwise import Pointwise
from hotloop._backends.cpu.sums import RunningSum, accumulates, write_or_add
from hotloop._backends.cpu.windows import each_position, source_offset


@dataclass(frozen=True)
class Reader:
    """How a vector gets a source channel for each lane.

    Its lanes lie in one group ("repeat"), in two ("pair"), or in any ("gather"). Or it holds whole
    groups of `sizes` = (share, depth), whose channels are one load and a "shuffle".
    """

    access: Literal["repeat", "pair", "shuffle", "gather"]
    sizes: tuple[int, int] = (1, 1)

    @staticmethod
    def suited_to(share: int, depth: int, lanes: int) -> "Reader":
        if share % lanes == 0:
            return Reader("repeat")
        if lanes % share == 0 and share % depth == 0:
            return Reader("shuffle", (share, depth))
        return Reader("pair" if share > lanes else "gather")

    @property
    def unrolled_depth(self) -> int | None:
        return self.sizes[1] if self.access == "shuffle" else None


class Lanes:
    """The vector of the result at `column`. Lanes in the padding read what the last column does."""

    def __init__(self, code: Code, reader: Reader, column: Value) -> None:
        self._code, self._reader = code, reader
        share, depth = code.argument("share"), code.argument("depth")
        last = code.argument("width") - 1
        columns = code.columns(column).cast("zext", INT64)
        if reader.access == "shuffle":
            own = code.intrinsic("smin", column, last // code.lanes * code.lanes)
            self._first = own // reader.sizes[0] * reader.sizes[1]
        elif reader.access == "gather":
            self._offsets = code.intrinsic("smin", columns, last) // share * depth
        else:
            group = code.intrinsic("smin", column, last) // share
            self._first = group * depth
            self._second = code.intrinsic("smin", group + 1, last // share) * depth
            self._is_first = columns < (group + 1) * share

    def read(self, pixel: Pointer, index: Value | int) -> Value:
        """Channel `index` of each lane's group. For a shuffle, that is a number."""
        code, access = self._code, self._reader.access
        if access == "shuffle":
            assert isinstance(index, int)
            share, depth = self._reader.sizes
            values = pixel.vector(self._first, code.lanes // share * depth)
            return values.shuffle(values, [i // share * depth + index for i in range(code.lanes)])
        if access == "gather":
            return (pixel + index).gathered(self._offsets, self._offsets >= 0)
        first = pixel[self._first + index].spread(code.lanes)
        if access == "repeat":
            return first
        return code.where(self._is_first, first, pixel[self._second + index])


def _stored_at(code: Code, output: Value) -> Value:
    """Where an output's first weight lies."""
    within = output & (code.argument("panel") - 1)
    return (output - within) * code.argument("weight_inputs") + within


@dataclass(frozen=True)
class TransposeGroups(Kernel):
    """Leaves in `scratch` the weights that make the input gradient a forward pass.

    They are in panels of one vector, with `transposed_inputs` rows each.
    """

    def emit(self, code: Code) -> None:
        share, depth, panel = (code.argument(name) for name in ("share", "depth", "panel"))
        with (
            code.loop(0, code.argument("groups")) as group,
            code.loop(0, code.argument("taps")) as tap,
            code.loop(0, depth) as output,
            code.loop(0, share) as channel,
        ):
            weights = code.pointer("weight") + _stored_at(code, group * depth + output)
            column = group * share + channel
            row = column // code.lanes * code.argument("transposed_inputs") + tap * depth + output
            place = row * code.lanes + column % code.lanes
            code.pointer("scratch")[place] = weights[(tap * share + channel) * panel]


@dataclass(frozen=True)
class Convolve(Kernel):
    """One pixel of `height` images at a time, so that they share each vector of weights.

    The columns go in runs of `span`, whose weights stay in the nearest cache.
    """

    reader: Reader
    height: int
    epilogue: Pointwise
    is_long: bool

    def emit(self, code: Code) -> None:
        padded, span = code.argument("padded"), code.argument("span")
        totals = code.stack(code.real, self.height * code.lanes)
        with code.loop(0, code.rows, self.height) as top, code.loop(0, padded, span) as first:
            count = code.intrinsic("smin", code.rows - top, self.height)
            stride = code.argument("input_stride")
            images = [  # past the chunk, its last again
                code.tensor("input", "input_stride")
                + (top + code.intrinsic("smin", count - 1, index)) * stride
                for index in range(self.height)
            ]
            last = code.intrinsic("smin", first + span, padded)
            with each_position(code) as position, code.loop(first, last, code.lanes) as column:
                lanes, sums = Lanes(code, self.reader, column), self._new_sums(code)
                weights = code.pointer("weight") + _stored_at(code, column)
                for y, x, tap in position.each_tap():
                    offset = source_offset(code, y, x)
                    for index in self._each_channel(code):
                        row = tap * code.argument("depth") + index
                        weight = weights.vector(row * code.argument("panel"))
                        for total, image in zip(sums, images, strict=True):
                            total.add(lanes.read(image + offset, index) * weight)
                for number, total in enumerate(sums):
                    totals[number * code.lanes] = total.value
                with code.loop(0, count) as each:
                    produced = totals.vector(each * code.lanes)
                    self.epilogue.apply(code, top + each, column, produced, position.pixel)

    def _new_sums(self, code: Code) -> list[RunningSum]:
        return [RunningSum(code, self.is_long) for _ in range(self.height)]

    def _each_channel(self, code: Code) -> Iterator[Value | int]:
        if self.reader.unrolled_depth:
            yield from range(self.reader.unrolled_depth)
            return
        with code.loop(0, code.argument("depth")) as index:
            yield index


@dataclass(frozen=True)
class WeightGradient(Kernel):
    """As `convolution.ConvolveWeightGradient`. A tile is `height` channels by `vectors`."""

    reader: Reader
    height: int
    vectors: int
    has_long_pixel_rows: bool
    is_long: bool

    def emit(self, code: Code) -> None:
        block_rows, block_height = code.argument("block_rows"), code.argument("block_height")
        # A partition without rows still clears its gradients.
        with (
            code.loop(0, code.intrinsic("smax", code.rows, 1), block_rows) as row,
            code.loop(0, code.argument("y_outputs"), block_height) as y,
            code.loop(code.argument("first_tile"), code.argument("last_tile")) as tile,
        ):
            rows = row, code.intrinsic("smin", row + block_rows, code.rows)
            self._tile(code, tile, rows, (y, y + block_height), accumulates(code) | (row + y > 0))

    def _tile(
        self,
        code: Code,
        tile: Value,
        rows: tuple[Value, Value],
        ys: tuple[Value, Value],
        adds: Value,
    ) -> None:
        depth, x_kernel = code.argument("depth"), code.argument("x_kernel")
        inputs = code.argument("y_kernel") * x_kernel * depth
        output = tile * self.height // inputs * (self.vectors * code.lanes)
        first_input = tile * self.height % inputs
        tap, channel = first_input // depth, first_input % depth
        down, across = tap // x_kernel, tap % x_kernel
        columns = [output + index * code.lanes for index in range(self.vectors)]
        lanes = [Lanes(code, self.reader, column) for column in columns]
        sums = [
            [RunningSum(code, self.has_long_pixel_rows) for _ in range(self.height)] for _ in lanes
        ]
        top, bottom = outputs_inside(code, "y", down)
        image = code.tensor("input", "input_stride") + code.argument("input_corner")
        image += down * code.argument("y_tap_step") + across * code.argument("x_tap_step")
        with (
            code.loop(*rows) as row,
            code.loop(
                code.intrinsic("smax", top, ys[0]), code.intrinsic("smin", bottom, ys[1])
            ) as y,
            code.loop(*outputs_inside(code, "x", across)) as x,
        ):
            pixel, grad = image, code.tensor("grad")
            for name, index in (("row", row), ("y", y), ("x", x)):
                pixel += index * code.argument(f"{name}_input_step")
                grad += index * code.argument(f"{name}_grad_step")
            for column, own, totals in zip(columns, lanes, sums, strict=True):
                dy = grad.vector(column)
                for number, total in enumerate(totals):
                    own_channel = number if self.reader.unrolled_depth else channel + number
                    total.add(own.read(pixel, own_channel) * dy)
        for column, totals in zip(columns, sums, strict=True):
            for number, total in enumerate(totals):
                offset = _stored_at(code, column) + (first_input + number) * code.argument("panel")
                value = code.where(code.inside(column), total.value, 0)
                write_or_add(code, offset, value, adds, self.is_long)
