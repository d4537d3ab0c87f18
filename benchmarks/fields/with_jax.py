"""JAX with Optax, on ready batches: under `lax.scan`, or one "jit" function a step."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.fields.peer_losses import loss
from benchmarks.fields.problems import Field
from benchmarks.runner import Runner
from benchmarks.with_jax import Loop

_SCANNED_STEPS = 40


def prepare(field: Field, device: str, form: str) -> Runner:
    exact = field.precision == "float32"
    jax.config.update("jax_default_matmul_precision", "highest" if exact else "default")
    types = {
        "index": jnp.uint32,
        "matmul": "float32" if field.precision == "tf32" else field.precision,
    }
    rate, betas, eps = field.adam
    optimizer, batches = optax.adam(rate, *betas, eps), list(map(jnp.asarray, field.arrays()))

    def step(carried: Any, batch: Any) -> Any:
        weights, state = carried
        gradients = jax.grad(
            lambda own: loss(field, jnp, lambda x, kind: x.astype(types[kind]), own, *batch)
        )(weights)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state

    def scanned(carried: Any, batches: Any) -> Any:
        def body(carried: Any, index: Any) -> Any:
            return step(carried, [each[index] for each in batches]), None

        return jax.lax.scan(body, carried, jnp.arange(steps) % field.batches)[0]

    weights = jax.tree.map(jnp.asarray, field.initial_weights())
    steps = _SCANNED_STEPS if device == "cuda" else field.batches
    start = weights, optimizer.init(weights)
    if form == "jit":
        return Loop(step, start, list(zip(*batches, strict=True)), field.batches)
    return Loop(scanned, start, [batches], steps)
