"""The arithmetic of a pipeline's encoder, as ONNX nodes."""

import numpy as np
from numpy.typing import ArrayLike

from hotloop._exchange.onnx_file import OnnxFile
from hotloop._model.comparison import RowShape


class InFloat64:
    """Steps with a number for each value of a row, in which a large offset costs no digits."""

    def __init__(self, file: OnnxFile, shape: RowShape) -> None:
        self.file, self.shape = file, shape

    def _steps(self, x: str, *steps: tuple[str, ArrayLike]) -> str:
        x = self.file.cast(x, np.float64)
        for kind, values in steps:
            x = self.file.node(kind, x, self._constant(values))
        return x

    def _constant(self, values: ArrayLike) -> str:
        return self.file.constant(np.reshape(values, self.shape), np.float64)

    def clipped(self, x: str, low: ArrayLike, high: ArrayLike) -> str:
        return self._steps(x, ("Max", low), ("Min", high))

    def standardised(self, x: str, mean: ArrayLike, std: ArrayLike) -> str:
        return self._steps(x, ("Sub", mean), ("Div", std))

    def restored(self, x: str, mean: ArrayLike, std: ArrayLike) -> str:
        return self._steps(x, ("Mul", std), ("Add", mean))

    def drawn_in(self, x: str, low: ArrayLike, high: ArrayLike, margin: ArrayLike) -> str:
        """Beyond `low` and `high`, it goes on as margin * log1p(distance / margin)."""
        node, usual, scale = self.file.node, self.clipped(x, low, high), self._constant(margin)
        excess = node("Div", node("Sub", x, usual), scale)
        size = node("Log", node("Add", node("Abs", excess), self.file.constant(1, np.float64)))
        return node("Add", usual, node("Mul", node("Mul", node("Sign", excess), size), scale))
