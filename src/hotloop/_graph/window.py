"""Where the windows of a convolution or a pooling lie in their image."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    """Tap t of output o is at o * stride - padding + t * dilation, which may be outside."""

    size: int
    outputs: int
    kernel: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        """From a window's first tap to its last, both included."""
        return (self.kernel - 1) * self.dilation + 1

    def place(self, output: int, tap: int) -> int:
        return output * self.stride - self.padding + tap * self.dilation

    def outputs_inside(self, tap: int) -> range:
        """The outputs whose tap lies in the image."""
        start = max(0, -(self.place(0, tap) // self.stride))
        stop = min(self.outputs, -((self.place(0, tap) - self.size) // self.stride))
        return range(start, max(start, stop))

    def divisor(self, output: int, counts_padding: bool) -> int:
        """Of an average. What lies past the padding, under `ceil_mode`, never counts."""
        margin, first = self.padding * counts_padding, self.place(output, 0)
        return min(first + self.kernel, self.size + margin) - max(first, -margin)


@dataclass(frozen=True)
class Window:
    y: Axis
    x: Axis

    @property
    def taps(self) -> int:
        return self.y.kernel * self.x.kernel

    @property
    def outputs(self) -> int:
        return self.y.outputs * self.x.outputs
