"""The meaning of each task, in float64 NumPy."""

from functools import partial
from typing import Any, NoReturn

import numpy as np

from hotloop._backends import tasks
from hotloop._backends.host import HostOperations, HostStep, numpy_step, unowned
from hotloop._backends.interface import Backend
from hotloop._backends.reference import windows
from hotloop._backends.reference.windows import Array
from hotloop._backends.view import View
from hotloop._errors import InputError
from hotloop._graph import random
from hotloop._graph.formula import Formula
from hotloop._graph.numpy_emitter import evaluate
from hotloop._graph.window import Window


def _map(formula: Formula, *inputs: Array) -> Any:
    return evaluate(formula, *inputs)[0]


def _matmul(a: Array, b: Array, bias: Array) -> Any:
    return a @ b + bias


def _draw(formula: Formula, seed: int, size: int, time: Array, *numbers: Array) -> Any:
    return _map(
        formula, random.matrix_words(size, seed % 2**64, int(time)).astype(np.float64), *numbers
    )


def _image_to_columns(window: Window, channels_last: bool, images: Array) -> Array:
    taps = windows.cut(images.reshape(-1, images.shape[-1]), window)
    return taps if channels_last else taps.reshape(len(images), -1, window.taps).swapaxes(1, 2)


def _columns_to_image(window: Window, channels_last: bool, averages: bool, columns: Array) -> Any:
    taps = columns if channels_last else columns.swapaxes(1, 2)[..., None]
    taps = taps.reshape(-1, *taps.shape[2:])
    total = windows.add_back(taps, window)
    if not averages:
        return total
    largest, negated_least = (
        windows.add_back(signed, window, np.maximum, -np.inf) for signed in (taps, -taps)
    )
    count = np.maximum(windows.add_back(np.ones_like(taps), window), 1)
    return np.where(largest == -negated_least, largest, total / count)


def _step(function: Any, *inputs: View | float, out: View) -> HostStep:
    arrays = [unowned(each) if isinstance(each, View) else np.array(each) for each in inputs]

    def assign(result: Array) -> None:
        computed = np.asarray(function(*(array.astype(np.float64) for array in arrays)))
        result[...] = computed.reshape(result.shape) if computed.ndim else computed

    return numpy_step(assign, out)


class ReferenceOperations(HostOperations):
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def prepare(
        self, task: tasks.Task, scratch: tasks.Scratch, setting: tasks.Setting | None
    ) -> list[HostStep]:
        function: Any
        inputs: tuple[View | float, ...]
        match task:
            case tasks.RunProgram(program):
                return [partial(program.run, tasks.STAGE, 1)]
            case tasks.Map(formula):
                function, real = partial(_map, formula), task.out.dtype.type
                with np.errstate(over="ignore"):
                    inputs = tuple(x if isinstance(x, View) else real(x) for x in task.inputs)
            case tasks.Copy(source):
                function, inputs = np.asarray, (source,)
            case tasks.Matmul(a, b, bias):
                function, inputs = _matmul, (a, b, bias or 0)
            case tasks.Sum(source):
                function, inputs = partial(np.sum, axis=1), (source,)
            case tasks.Draw(formula, numbers, seed, time, out):
                function, inputs = partial(_draw, formula, seed, out.size), (time or 0, *numbers)
            case tasks.ImageToColumns(images, window, channels_last):
                function, inputs = partial(_image_to_columns, window, channels_last), (images,)
            case tasks.ColumnsToImage(columns, window, channels_last, averages):
                function = partial(_columns_to_image, window, channels_last, averages)
                inputs = (columns,)
        return [_step(function, *inputs, out=task.out)]

    def compiling_backend(self, dtype: np.dtype[Any], setting: tasks.Setting | None) -> Backend:
        return self.backend

    def variants(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError("the reference device has no kernels to tune; use cpu or cuda")

    graph_variants = peak_flops = variants
