"""JAX with Optax: `lax.scan` over an epoch's ready batches, as it is ("scan") or "unrolled".

A sweep's members go through `vmap`, and share each batch. Inference is one "jit" function.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.runner import Runner
from benchmarks.workloads import UNROLLED_STEPS, Workload, member_rates

_RATE = 1e-3


def prepare(workload: Workload, device: str, form: str) -> Runner:
    return _Inference(workload) if workload.task == "inference" else _Training(workload, form)


def _dtype(workload: Workload) -> Any:
    return jnp.bfloat16 if workload.precision == "bfloat16" else jnp.float32


def _forward(parameters: Any, x: Any) -> Any:
    for index, (weight, bias) in enumerate(parameters):
        x = (jax.nn.relu(x) if index else x) @ weight.astype(x.dtype) + bias.astype(x.dtype)
    return x


def _descend(parameters: Any, directions: Any, rate: Any) -> Any:
    return jax.tree.map(lambda value, direction: value - rate * direction, parameters, directions)


class _JaxRunner(Runner):
    def peak_gpu_bytes(self) -> int:
        return int(jax.devices()[0].memory_stats()["peak_bytes_in_use"])


class _Training(_JaxRunner):
    def __init__(self, workload: Workload, form: str) -> None:
        self.steps_a_repeat = workload.batches
        x, y = (
            array.reshape(workload.batches, workload.batch_size, *array.shape[1:])
            for array in workload.data()
        )
        self._batches = jnp.asarray(x, _dtype(workload)), jnp.asarray(y)
        # `optax.adam` is this and one rate, where a sweep has a rate for each member.
        adam = optax.scale_by_adam()
        parameters = jax.tree.map(jnp.asarray, workload.initial_weights())
        self._state = parameters, adam.init(parameters)

        def loss(parameters: Any, x: Any, y: Any) -> Any:
            output = _forward(parameters, x).astype(jnp.float32)
            if workload.loss == "cross_entropy":
                return optax.softmax_cross_entropy_with_integer_labels(output, y).mean()
            return jnp.square(output - y).mean()

        gradient, descend = jax.grad(loss), _descend
        rate = member_rates() if workload.task == "sweep" else _RATE
        if workload.task == "sweep":
            gradient, descend = jax.vmap(gradient, in_axes=(0, None, None)), jax.vmap(descend)

        def step(state: Any, batch: Any) -> tuple[Any, None]:
            parameters, moments = state
            directions, moments = adam.update(gradient(parameters, *batch), moments)
            return (descend(parameters, directions, rate), moments), None

        def epoch(state: Any, batches: Any) -> Any:
            return jax.lax.scan(
                step, state, batches, unroll=UNROLLED_STEPS if form == "unrolled" else 1
            )[0]

        self._epoch = jax.jit(epoch, donate_argnums=0).lower(self._state, self._batches).compile()

    def run(self, repeats: int) -> None:
        for _ in range(repeats):
            self._state = self._epoch(self._state, self._batches)
        jax.block_until_ready(self._state)


class _Inference(_JaxRunner):
    """The weights, the batch and the output are all in the workload's precision."""

    def __init__(self, workload: Workload) -> None:
        arrays = workload.initial_weights(), workload.data()[0][: workload.batch_size]
        self._arguments = jax.tree.map(lambda array: jnp.asarray(array, _dtype(workload)), arrays)
        self._forward = jax.jit(_forward).lower(*self._arguments).compile()

    def run(self, repeats: int) -> None:
        for _ in range(repeats):
            output = self._forward(*self._arguments)
        output.block_until_ready()
