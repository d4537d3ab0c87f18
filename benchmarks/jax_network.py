"""A described network as a JAX function, in training mode. Images are NHWC."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import layers
from benchmarks.layers import Placed, Shape, walk
from benchmarks.networks import Network
from benchmarks.workloads import Array

_EPSILON = 1e-5
_MOMENTUM = 0.1
_ACTIVATIONS = {
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "softplus": jax.nn.softplus,
    "snake": lambda x: x + jnp.sin(x) ** 2,
}


def channels_last(batch: Array) -> Array:
    return np.moveaxis(batch, 1, -1)


def parameters_from(network: Network, weights: Mapping[str, Array]) -> dict[str, Any]:
    """From PyTorch's layouts to those with which no step has to transpose anything."""
    parameters = dict(weights)
    flattened: Shape | None = None
    for placed in walk(network.sequence):
        name = f"{placed.name}.weight"
        match placed.layer:
            case layers.Conv():
                parameters[name] = weights[name].transpose(2, 3, 1, 0)
            case layers.UpConv():  # flipped, as `conv_transpose` takes it
                parameters[name] = weights[name].transpose(2, 3, 0, 1)[::-1, ::-1]
            case layers.Flatten():
                flattened = placed.input_shape
            case layers.Dense(units):
                weight = weights[name]
                if flattened:
                    weight = channels_last(weight.reshape(units, *flattened)).reshape(units, -1)
                parameters[name], flattened = weight.swapaxes(-1, -2), None
    return {name: jnp.asarray(array) for name, array in parameters.items()}


def initial_state(network: Network) -> dict[str, Any]:
    """What a step changes besides the parameters: running statistics, and random keys."""
    state = {}
    for index, placed in enumerate(walk(network.sequence)):
        match placed.layer:
            case layers.BatchNorm():
                state[f"{placed.name}.running_mean"] = jnp.zeros(placed.input_shape[0])
                state[f"{placed.name}.running_var"] = jnp.ones(placed.input_shape[0])
            case layers.Dropout():
                state[f"{placed.name}.key"] = jax.random.key(index)
    return state


def forward(
    network: Network, parameters: dict[str, Any], state: dict[str, Any], x: Any
) -> tuple[Any, dict[str, Any]]:
    """The output, in the type of `x`, and the next state."""
    current = _Pass(parameters, dict(state))
    return current.through(network.sequence, x), current.state


@dataclass(frozen=True)
class _Pass:
    parameters: dict[str, Any]
    state: dict[str, Any]

    def through(self, sequence: list[Placed], x: Any) -> Any:
        for placed in sequence:
            x = self._layer(placed, x)
        return x

    def _layer(self, placed: Placed, x: Any) -> Any:
        def parameter(kind: str) -> Any:
            value = self.parameters[f"{placed.name}.{kind}"].astype(x.dtype)
            return jax.lax.stop_gradient(value) if placed.is_frozen else value

        match placed.layer:
            case layers.Dense(bias=bias):
                y = x @ parameter("weight")
                return y + parameter("bias") if bias else y
            case layers.Conv(stride=stride, padding=padding, bias=bias, groups=groups):
                y = jax.lax.conv_general_dilated(
                    x,
                    parameter("weight"),
                    (stride, stride),
                    [(padding, padding)] * 2,
                    dimension_numbers=("NHWC", "HWIO", "NHWC"),
                    feature_group_count=groups,
                )
                return y + parameter("bias") if bias else y
            case layers.UpConv():
                y = jax.lax.conv_transpose(x, parameter("weight"), (2, 2), "VALID")
                return y + parameter("bias")
            case layers.GroupNorm(groups):
                wide = x.astype(jnp.float32).reshape(len(x), -1, groups, x.shape[-1] // groups)
                normal = jax.nn.standardize(wide, (1, 3), epsilon=_EPSILON).reshape(x.shape)
                return normal.astype(x.dtype) * parameter("weight") + parameter("bias")
            case layers.Skip():
                return jnp.concatenate([x, self.through(placed.branches[0], x)], -1)
            case layers.MaxPool(kernel, stride, padding):
                return _max_pool(x, kernel, stride, padding)
            case layers.AvgPool(kernel, stride):
                return _reduce_windows(x, 0.0, jax.lax.add, kernel, stride) / kernel**2
            case layers.GlobalAvgPool():
                return x.mean((1, 2))
            case layers.BatchNorm():
                return self._batch_norm(placed.name, x)
            case layers.LayerNorm():
                normal = jax.nn.standardize(x.astype(jnp.float32), epsilon=_EPSILON)
                return normal.astype(x.dtype) * parameter("weight") + parameter("bias")
            case layers.Activation(name):
                return _ACTIVATIONS[name](x)
            case layers.ReLU():
                return jax.nn.relu(x)
            case layers.Flatten():
                return x.reshape(len(x), -1)
            case layers.Dropout(p):
                name = f"{placed.name}.key"
                self.state[name], key = jax.random.split(self.state[name])
                return jnp.where(jax.random.bernoulli(key, 1 - p, x.shape), x / (1 - p), 0)
            case layers.Residual():
                body, shortcut = placed.branches
                return self.through(body, x) + self.through(shortcut, x)

    def _batch_norm(self, name: str, x: Any) -> Any:
        """As in Flax: in float32, with both moments from one pass over `x`."""
        wide, axes, count = x.astype(jnp.float32), tuple(range(x.ndim - 1)), x.size // x.shape[-1]
        mean = wide.mean(axes)
        variance = jnp.maximum(jnp.square(wide).mean(axes) - jnp.square(mean), 0)
        for kind, value in (("mean", mean), ("var", variance * (count / (count - 1)))):
            running = f"{name}.running_{kind}"
            self.state[running] = (1 - _MOMENTUM) * self.state[running] + _MOMENTUM * value
        scale = self.parameters.get(f"{name}.weight", 1) * jax.lax.rsqrt(variance + _EPSILON)
        return ((wide - mean) * scale + self.parameters[f"{name}.bias"]).astype(x.dtype)


def _max_pool(x: Any, kernel: int, stride: int, padding: int) -> Any:
    rows, height, width, channels = x.shape
    if padding or stride != kernel or height % kernel or width % kernel:
        return _reduce_windows(x, -np.inf, jax.lax.max, kernel, stride, padding)
    # The gradient of a plain reduction fuses with its neighbours, and that of windows scatters.
    tiles = x.reshape(rows, height // kernel, kernel, width // kernel, kernel, channels)
    return _max_of_tiles(tiles, kernel)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _max_of_tiles(tiles: Any, kernel: int) -> Any:
    """Its gradient goes by the winners' indices, as PyTorch's does.

    JAX's own finds them by `tiles == maximum`. XLA computes a normalisation before it again for
    that, with other FMAs, so some windows have no equal value and lose their gradient.
    """
    return tiles.max((2, 4))


def _tap_indices(kernel: int) -> Any:
    return jnp.arange(kernel**2, dtype=np.min_scalar_type(kernel**2)).reshape(kernel, 1, kernel, 1)


def _max_and_winners(tiles: Any, kernel: int) -> Any:
    def better(a: Any, b: Any) -> tuple[Any, Any]:
        wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return jnp.where(wins, a[0], b[0]), jnp.where(wins, a[1], b[1])

    taps = jnp.broadcast_to(_tap_indices(kernel), tiles.shape)
    identities = np.array(-np.inf, tiles.dtype), np.array(0, taps.dtype)
    return jax.lax.reduce((tiles, taps), identities, better, (2, 4))


def _to_winners(kernel: int, winners: Any, grad: Any) -> tuple[Any]:
    is_winner = winners[:, :, None, :, None] == _tap_indices(kernel)
    return (jnp.where(is_winner, grad[:, :, None, :, None], 0),)


_max_of_tiles.defvjp(_max_and_winners, _to_winners)


def _reduce_windows(
    x: Any, identity: float, operation: Any, kernel: int, stride: int, padding: int = 0
) -> Any:
    window, strides = (1, kernel, kernel, 1), (1, stride, stride, 1)
    margins = [(side, side) for side in (0, padding, padding, 0)]
    return jax.lax.reduce_window(x, identity, operation, window, strides, margins)
