"""No formula costs a network its plan: approximations, calls, shared slots and row groups."""

import functools
import re

import layered_cases
import numpy as np
import pytest
from conftest import GPUS
from cuda_planning import assert_compile, context_for, plan, prediction_graph, training_graph
from rounding import assert_within_rounding
from scipy import special

import hotloop as hl
from hotloop import nn
from hotloop._backends.cuda.choice import choose_plan, planned
from hotloop._backends.cuda.fused import search
from hotloop._backends.cuda.job import QUICK_TO_COMPILE
from hotloop._backends.cuda.resident import layout
from hotloop._backends.cuda.resident.plan import find_resident_step
from hotloop._graph import ops
from hotloop._model.network import traced_network

HOPPER = GPUS["sm90"]
FIELD, TINY = (32, 64, 64, 64, 64, 3), (16, 64, 64, 1)
ACTIVATIONS = {
    "tanh": np.tanh,
    "silu": nn.silu,
    "gelu": nn.gelu,
    "snake": lambda x: x + np.sin(x) ** 2,
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
}


def layers_of(widths, *between):
    hidden = [layer for width in widths[1:-1] for layer in (nn.Dense(width), *between)]
    return [*hidden, nn.Dense(widths[-1])]


def context_of(layers, width, rows=64, precision="tf32", loss="mse"):
    network = traced_network(layers, width, loss)
    return context_for(network, training_graph(network), rows, precision, HOPPER)


def approximations(layers, precision="tf32", loss="mse"):
    found = set()
    for op in context_of(layers, 4, precision=precision, loss=loss).graph.ops:
        formula = getattr(op.epilogue if isinstance(op, ops.Fused) else op, "formula", None)
        found.update(step.operation for step in getattr(formula, "steps", ()))
    return {name.removesuffix("_approx") for name in found if name.endswith("_approx")}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_any_activation_keeps_relus_plan(name):
    context = context_of(layers_of(FIELD, ACTIVATIONS[name]), FIELD[0], 1 << 18, "bfloat16")
    (region,) = choose_plan("auto", context).regions
    assert len(region.sums) == len(FIELD) - 1
    assert {op for op in context.graph.ops if isinstance(op, ops.Fused)} <= set(region.flow.ops)
    tiny = context_of(layers_of(TINY, ACTIVATIONS[name]), TINY[0])
    # With the longest formulas, teams that share the work can be as fast as one block.
    assert choose_plan("auto", tiny).plan in ("resident", "fused")
    assert not isinstance(find_resident_step(tiny, QUICK_TO_COMPILE), str)


def long_formula(x):
    for _ in range(3):
        x = np.arctan(x) + np.cos(x) / (2 + np.exp(-x * x))
    return x


def test_a_very_long_formula_becomes_a_call():
    context = context_of(layers_of(FIELD, long_formula), FIELD[0], 1 << 18, "bfloat16")
    choice, made = planned("auto", context)
    assert [len(region.flow.called) for region in choice.regions] == [4]
    assert_compile(made.sources, HOPPER)


def test_only_what_lies_between_rounding_matmuls_is_approximated():
    dense = functools.partial(nn.Dense, 8)
    assert approximations([dense(), np.tanh, dense()]) == {"tanh"}
    assert approximations([dense(), np.tanh, dense()], "bfloat16") == {"tanh"}
    assert not approximations([dense(), np.tanh, dense()], "float32")
    assert not approximations([dense(), np.tanh, dense()], "float64")
    assert not approximations([np.sin, dense(), np.tanh])
    assert not approximations([dense(), dense()], loss=lambda out, y: np.log(np.cosh(out - y)))


@pytest.mark.parametrize(
    ("formula", "exact"),
    [
        (lambda x: np.log(1 - np.tanh(x) ** 2 + 1e-9), "tanh"),
        (lambda x: x / np.sin(x), "sin"),
        (lambda x: np.floor(10 * np.exp(x)) + x, "exp"),
    ],
)
def test_an_error_that_would_grow_is_not_made(formula, exact):
    network = traced_network([nn.Dense(8), formula, nn.Dense(8)], 4, "mse")
    made = plan(network, 64, "tf32", HOPPER, graph=prediction_graph(network))
    bodies = [job.call for launch in made.launches for job in launch.jobs]
    assert any(re.search(rf"\b{exact}\(", body) for body in bodies)
    assert not any(f"{exact}_approx" in body for body in bodies)


def test_a_layer_norm_takes_one_pass_over_memory_each_way():
    made = planned("layered", context_of(layers_of((8, 512, 2), nn.LayerNorm(), nn.gelu), 8))[1]
    functions = [job.function for launch in made.launches for job in launch.jobs]
    assert functions.count("row_group") == 2 and "row_reduce" not in functions


@pytest.mark.parametrize("wanted", ["layered", "fused", "resident"])
def test_the_dropout_rate_is_in_no_kernel(wanted):
    first, second = (
        plan(traced_network(layers_of(TINY, nn.Dropout(p)), 16, "mse"), 64, "tf32", HOPPER, wanted)
        for p in (0.1, 0.37)
    )
    assert list(first.sources) == list(second.sources) != []


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ours", "true", "low", "high"),
    [
        (np.tanh, np.tanh, -20, 20),
        (np.exp, np.exp, -80, 80),
        (np.expm1, np.expm1, -20, 20),
        (np.log, np.log, 2, 1e30),
        (np.log1p, np.log1p, -0.9, 1e6),
        (np.sqrt, np.sqrt, 0, 1e30),
        (np.sin, np.sin, -3, 3),
        (np.reciprocal, np.reciprocal, -1e30, 1e30),
        (nn.sigmoid, special.expit, -80, 80),
        (nn.silu, lambda x: x * special.expit(x), -80, 80),
        (nn.gelu, lambda x: x * special.ndtr(x), -1, 1e30),
    ],
)
def test_an_approximation_is_as_good_as_tf32(ours, true, low, high):
    """The matmuls pass on these values as they are, and round the result to 11 bits."""
    sizes = np.outer(2.0 ** np.arange(-12, 99), np.arange(64, 128) / 64).ravel()
    x = np.concatenate([sizes, -sizes, [np.nan]])
    x = x[~((x < low) | (x > high))]
    layers = [nn.Dense(1, bias=False), ours, nn.Dense(1, bias=False)]
    assert approximations(layers)
    model = hl.Model(layers, 1, device="cuda", precision="tf32")
    model.set_weights({"0.weight": [[1]], "2.weight": [[1]]})
    np.testing.assert_allclose(model.predict(x)[:, 0], true(x), rtol=2**-10)


@pytest.mark.gpu
@pytest.mark.parametrize("wanted", ["fused", "resident"])
@pytest.mark.parametrize("calls", [False, True])
@pytest.mark.parametrize(
    ("name", "precision"), [("gelu", "bfloat16"), ("snake", "tf32"), ("mish", "float32")]
)
def test_written_out_and_as_calls(name, precision, calls, wanted, monkeypatch):
    for module in (search, layout):
        monkeypatch.setattr(module, "both_ways", lambda flow: [flow(calls=calls)])
    layers = layers_of((6, 40, 40, 2), ACTIVATIONS[name], nn.Dropout(0.2))
    x, y = (layered_cases.normal(layered_cases.ROWS, width, seed=width) for width in (6, 2))
    train = functools.partial(layered_cases.fitted, layers, x, y)
    actual = train(device="cuda", precision=precision, plan=wanted)
    assert_within_rounding(actual, lambda: train(device="reference"), precision)
