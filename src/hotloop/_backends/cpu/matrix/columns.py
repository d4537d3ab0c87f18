"""im2col and col2im. An item is one row of an image's windows, or of its pixels."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hotloop._backends import tasks
from hotloop._backends.cpu.code import INT32, Code, Value, Variable
from hotloop._backends.cpu.kernel import Arguments, Kernel
from hotloop._backends.cpu.machine import Target
from hotloop._backends.cpu.matrix.runs import Lanes, each_vector, first_lanes, suits_streaming
from hotloop._backends.cpu.matrix.threads import Work, each_item, smaller
from hotloop._backends.cpu.sums import RunningSum, is_long
from hotloop._backends.cpu.windows import Position, table_entry, taps_along, walk_arguments
from hotloop._graph.window import Window


def _are_inside(code: Code, first: Value, step: int, length: Value) -> Value:
    """For the places first, first + step, ... of a row."""
    places = code.columns(code.integer(0)) * step + first.cast("trunc", INT32)
    return (places >= 0) & (places < length.cast("trunc", INT32))


@dataclass(frozen=True)
class CutWindows(Kernel):
    """Copies runs of a row of the image, every `step`th element, with zeros outside the row.

    With channels last, a run is a window's part of the row, or one tap if they are dilated.
    Otherwise it is one tap of all the windows.
    """

    step: int
    streams: bool

    def emit(self, code: Code) -> None:
        argument = code.argument
        with (
            each_item(code) as item,
            code.loop(0, argument("windows")) as window,
            code.loop(0, argument("y_kernel")) as down,
        ):
            image, top = item // argument("y_outputs"), item % argument("y_outputs")
            y = top * argument("y_stride") + down * argument("y_dilation") - argument("y_padding")
            row = code.pointer("images") + (image * argument("y_size") + y) * argument("row_length")
            length = code.where((y >= 0) & (y < argument("y_size")), argument("row_length"), 0)
            out = code.pointer("out") + (image * argument("out_image") + top * argument("out_top"))
            out += window * argument("out_window") + down * argument("out_down")
            with code.loop(0, argument("runs")) as run:
                start = window * argument("window_step") + run * argument("run_step")
                for lanes in each_vector(code, argument("run_length")):
                    first = start + lanes.first * self.step - argument("margin")
                    mask = lanes.within(_are_inside(code, first, self.step, length))
                    values = (row + first).masked_vector(mask, self.step)
                    lanes.store(out + run * argument("out_run"), values, self.streams)


def cut_work(task: tasks.ImageToColumns) -> Work:
    images, window, channels_last, out = task
    y, x, channels = window.y, window.x, images.shape[3]
    if channels_last:
        runs = 1 if x.dilation == 1 else x.kernel
        windows, run_length = x.outputs, x.kernel // runs * channels
        out_window = window.taps * channels
        out_top, out_run = x.outputs * out_window, run_length
    else:
        runs, windows, run_length = x.kernel, 1, x.outputs
        out_window, out_top, out_run = 0, x.outputs, window.outputs
    arguments = {
        "images": images.address,
        "out": out.address,
        **{f"y_{name}": value for name, value in vars(y).items()},
        "row_length": x.size * channels,
        "margin": x.padding * channels,
        "windows": windows,
        "window_step": x.stride * channels,
        "runs": runs,
        "run_step": x.dilation * channels,
        "run_length": run_length,
        "out_image": out.strides[0],
        "out_top": out_top,
        "out_window": out_window,
        "out_down": runs * out_run,
        "out_run": out_run,
    }
    kernel = CutWindows(1 if channels_last else x.stride, suits_streaming(out, run_length))
    return Work(kernel, arguments, images.shape[0] * y.outputs, 2 * out.nbytes)


def _combined(
    code: Code, terms: Iterable[tuple[Value, Value | None]], averages: bool, is_long: bool
) -> Value:
    """Each term has a mask, unless all its lanes count. It is zero outside that."""
    total = RunningSum(code, is_long)
    count, last, differing = (Variable(code, code.real_vector(0)) for _ in range(3))
    for term, mask in terms:
        total.add(term)
        if averages:
            counts = code.real_vector(0) < 1 if mask is None else mask
            is_new = code.where(term.equals(last.value), 0, count.value)
            differing.value += code.where(counts, is_new, 0)
            last.value = code.where(counts, term, last.value)
            count.value += code.where(counts, code.real_vector(1), 0)
    if not averages:
        return total.value
    return code.where(differing.value > 0, total.value / count.value, last.value)


@dataclass(frozen=True)
class JoinPixels(Kernel):
    """With channels last: a vector of a pixel's channels visits the windows that cover it."""

    averages: bool
    is_long: bool

    def emit(self, code: Code) -> None:
        argument = code.argument
        channels, across = argument("channels"), argument("x_positions")
        with each_item(code) as item, code.loop(0, across) as x:
            image, y = item // argument("y_positions"), item % argument("y_positions")
            columns = code.pointer("columns") + image * argument("columns_image")
            pixel = Position(code, y, x)

            def terms(lanes: Lanes) -> Iterator[tuple[Value, None]]:
                for top, left, tap in pixel.each_tap():
                    window = top * argument("x_sources") + left
                    yield lanes.load(columns + (window * argument("taps") + tap) * channels), None

            for lanes in each_vector(code, channels):
                result = _combined(code, terms(lanes), self.averages, self.is_long)
                lanes.store(code.pointer("out") + (item * across + x) * channels, result)


@dataclass(frozen=True)
class JoinPlanes(Kernel):
    """A vector of pixels that lie `stride` apart, whose windows are then neighbours."""

    averages: bool
    is_long: bool
    stride: int

    def emit(self, code: Code) -> None:
        argument, stride = code.argument, self.stride
        across, windows_across = argument("x_positions"), argument("x_sources")
        windows = argument("y_sources") * windows_across
        with each_item(code) as item, code.loop(0, smaller(across, stride)) as phase:
            plane, y = item // argument("y_positions"), item % argument("y_positions")
            columns = code.pointer("columns") + plane * argument("columns_image")
            entry = table_entry(code, "y", y)

            def terms(first: Value) -> Iterator[tuple[Value, Value]]:
                for top, down in taps_along(code, "y", entry):
                    with code.loop(0, argument("x_kernel")) as tap:
                        # `reach` whole strides keep the dividend from being negative.
                        shifted = phase + argument("shift") - tap * argument("x_dilation")
                        with code.when((shifted % stride).equals(0)):
                            left = first + shifted // stride - argument("reach")
                            mask = _are_inside(code, left, 1, windows_across)
                            tap_start = (down * argument("x_kernel") + tap) * windows
                            source = columns + (tap_start + top * windows_across + left)
                            yield source.masked_vector(mask), mask

            out = code.pointer("out") + (item * across + phase)
            for lanes in each_vector(code, (across - phase + (stride - 1)) // stride):
                result = _combined(code, terms(lanes.first), self.averages, self.is_long)
                if stride == 1:
                    lanes.store(out, result)
                else:
                    mask = lanes.within(first_lanes(code, code.integer(code.lanes)))
                    (out + lanes.first * stride).store_masked(result, mask, stride)


@functools.lru_cache(maxsize=64)
def _covering_windows(window: Window) -> Arguments:
    return walk_arguments(window, is_gradient=True)


def join_work(task: tasks.ColumnsToImage, target: Target) -> Work:
    columns, window, channels_last, averages, out = task
    arguments = _covering_windows(window) | {
        "columns": columns.address,
        "columns_image": columns.size // columns.shape[0],
        "out": out.address,
    }
    options = averages, is_long(window.taps, target)
    kernel: Kernel
    if channels_last:
        kernel = JoinPixels(*options)
        arguments |= {"channels": out.shape[3], "taps": window.taps}
    else:
        x = window.x
        kernel, reach = JoinPlanes(*options, x.stride), -(-x.span // x.stride)
        arguments |= {"x_dilation": x.dilation, "reach": reach}
        arguments["shift"] = x.padding + reach * x.stride
    return Work(kernel, arguments, out.shape[0] * window.y.size, 2 * (columns.nbytes + out.nbytes))
