"""JAX with Optax: `lax.scan` over an epoch's ready batches, as it is ("scan") or "unrolled",
or a Python loop that calls one "jit" function a step.

A sweep's members go through `vmap`, and share each batch. Inference is one "jit" function.
"""

from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks import autotuning
from benchmarks.jax_network import channels_last, forward, initial_state, parameters_from
from benchmarks.runner import Runner
from benchmarks.workloads import (
    MOMENTUM,
    QUANTILE,
    UNROLLED_STEPS,
    WEIGHT_DECAY,
    Workload,
    member_rates,
)

_RATE = 1e-3
_LOSSES = {
    "mse": optax.squared_error,
    "cross_entropy": optax.softmax_cross_entropy_with_integer_labels,
    "binary_cross_entropy": optax.sigmoid_binary_cross_entropy,
    "huber": optax.huber_loss,
    "quantile": lambda out, y: jnp.maximum(QUANTILE * (y - out), (1 - QUANTILE) * (out - y)),
}
# Optax's optimizers are these and one rate, where a sweep has a rate for each member.
_DIRECTIONS = {
    "adam": optax.scale_by_adam(),
    "adamw": optax.chain(optax.scale_by_adam(), optax.add_decayed_weights(WEIGHT_DECAY)),
    "sgd": optax.trace(MOMENTUM),
}


def prepare(workload: Workload, device: str, form: str) -> Runner:
    if workload.task == "inference":
        return _Inference(workload)
    return _training(workload, device, form)


def loss_and_state(workload: Workload, parameters: Any, state: Any, x: Any, y: Any) -> Any:
    output, state = forward(workload.network, parameters, state, x)
    return _LOSSES[workload.loss](output.astype(jnp.float32), y).mean(), state


def _dtype(workload: Workload) -> Any:
    return {"bfloat16": jnp.bfloat16, "float16": jnp.float16}.get(workload.precision, jnp.float32)


def _descend(parameters: Any, directions: Any, rate: Any) -> Any:
    return jax.tree.map(lambda value, direction: value - rate * direction, parameters, directions)


def training_step(workload: Workload) -> tuple[Any, Any]:
    """A function from (what is carried, a batch) to what is carried next; and the first of that."""
    optimizer = _DIRECTIONS[workload.optimizer]
    gradient = jax.grad(lambda *arguments: loss_and_state(workload, *arguments), has_aux=True)
    descend, rate = _descend, member_rates() if workload.task == "sweep" else _RATE
    if workload.task == "sweep":
        gradient, descend = jax.vmap(gradient, in_axes=(0, 0, None, None)), jax.vmap(descend)

    def step(carried: Any, batch: Any) -> Any:
        parameters, state, optimizer_state = carried
        gradients, state = gradient(parameters, state, *batch)
        directions, optimizer_state = optimizer.update(gradients, optimizer_state, parameters)
        return descend(parameters, directions, rate), state, optimizer_state

    parameters = parameters_from(workload.network, workload.initial_weights())
    return step, (parameters, initial_state(workload.network), optimizer.init(parameters))


class _JaxRunner(Runner):
    _compiled: Any

    def peak_gpu_bytes(self) -> int:
        """The executable's own. The allocator's peak would count the trials of autotuning."""
        memory = self._compiled.memory_analysis()
        fresh_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return int(memory.argument_size_in_bytes + memory.temp_size_in_bytes + fresh_outputs)


class Loop(_JaxRunner):
    """A repeat calls `function` on what it last returned and each of `calls`: so many `steps`."""

    def __init__(
        self, function: Any, carried: Any, calls: list[Any], steps: int, autotunes: bool = False
    ) -> None:
        self._carried, self._calls, self.steps_a_repeat = carried, calls, steps
        lowered = jax.jit(function, donate_argnums=0).lower(carried, calls[0])
        with autotuning.one_at_a_time() if autotunes else nullcontext():
            self._compiled = lowered.compile()

    def run(self, repeats: int) -> None:
        for _ in range(repeats):
            for data in self._calls:
                self._carried = self._compiled(self._carried, data)
        jax.block_until_ready(self._carried)


def _training(workload: Workload, device: str, form: str) -> Loop:
    x, y = workload.data()
    x, y = (
        array.reshape(workload.batches, workload.batch_size, *array.shape[1:])
        for array in (channels_last(x), y)
    )
    batches = jnp.asarray(x, _dtype(workload)), jnp.asarray(y)
    step, start = training_step(workload)

    def epoch(carried: Any, batches: Any) -> Any:
        unroll = UNROLLED_STEPS if form == "unrolled" else 1
        carried, _ = jax.lax.scan(
            lambda carried, batch: (step(carried, batch), None), carried, batches, unroll=unroll
        )
        return carried

    calls = list(zip(*batches, strict=True)) if form == "jit" else [batches]
    autotunes = device == "cuda" and workload.is_convolutional
    return Loop(step if form == "jit" else epoch, start, calls, workload.batches, autotunes)


class _Inference(_JaxRunner):
    """The weights, the batch and the output are all in the workload's precision."""

    def __init__(self, workload: Workload) -> None:
        network = workload.network
        parameters = parameters_from(network, workload.initial_weights())
        arrays = parameters, workload.data()[0][: workload.batch_size]
        self._arguments = jax.tree.map(lambda array: jnp.asarray(array, _dtype(workload)), arrays)
        function = jax.jit(lambda parameters, x: forward(network, parameters, {}, x)[0])
        self._compiled = function.lower(*self._arguments).compile()

    def run(self, repeats: int) -> None:
        for _ in range(repeats):
            output = self._compiled(*self._arguments)
        output.block_until_ready()
