"""The differential test's bounds admit a GPU's rounding, and refuse a fault."""

import draws
import numpy as np
import pytest
from rounding import assert_within_rounding, interpreted_by, is_exact, rounded
from test_differential import described, infer, train

import hotloop as hl
from hotloop import nn
from hotloop._backends.reference.interpreter import Interpreter
from hotloop._graph import ops
from hotloop._graph.values import Parameter, Tensor

OPERAND_BITS = {"tf32": 11, "bfloat16": 8}
QUICK_DRAWS = 10


class TensorCores(Interpreter):
    """Float32, but for what the matmuls read. In bfloat16, images are stored rounded too.

    With `rounds_all`, so is every tensor, which is more than any fused region does.
    """

    def __init__(self, precision, rounds_all, *arguments):
        super().__init__(*arguments)
        self._precision, self._rounds_all, self._multiplies = precision, rounds_all, False

    def _get(self, value, batch):
        values = super()._get(value, batch)
        is_operand = self._multiplies and isinstance(value, Parameter)
        return rounded(values, OPERAND_BITS[self._precision]) if is_operand else values

    def _stored(self, value, result):
        is_narrow = isinstance(value, Tensor) and (value.pixels > 1 or self._rounds_all)
        return rounded(result, 8 if is_narrow and self._precision == "bfloat16" else 24)

    def _apply(self, op, batch):
        self._multiplies = isinstance(op, ops.Matmul | ops.Convolution | ops.GradientOp)
        operands = {v: self.values[v] for v in op.tensors if self._multiplies and v in op.reads}
        bits = OPERAND_BITS[self._precision]
        self.values.update({value: rounded(matrix, bits) for value, matrix in operands.items()})
        results = super()._apply(op, batch) or ()
        self.values.update(operands)
        if isinstance(op, ops.Update):
            self._parameters[:] = rounded(self._parameters, 24)
        return [
            result if is_exact(op, value) else self._stored(value, result)
            for value, result in zip(op.writes, results, strict=False)
        ]


def pytest_generate_tests(metafunc):
    if "rounded_seed" in metafunc.fixturenames:
        seeds = metafunc.config.getoption("--draws") or range(QUICK_DRAWS)
        rounded_seeds = [seed for seed in seeds if draws.gpu_precision(seed) in OPERAND_BITS]
        metafunc.parametrize("rounded_seed", rounded_seeds)


def on_tensor_cores(drawn, compute):
    with interpreted_by(TensorCores, drawn.options["precision"], drawn.case.seed % 2):
        return compute()


def test_the_bounds_admit_the_rounding_of_tensor_cores(rounded_seed, augments_any_network):
    with described(draws.draw(rounded_seed, "cuda")) as drawn:
        for call in (train, infer):

            def compute(call=call):
                return call(drawn, drawn.model("reference"))

            actual = on_tensor_cores(drawn, compute)
            assert_within_rounding(actual, compute, drawn.options["precision"])


@pytest.mark.parametrize("precision", OPERAND_BITS)
@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("0.weight", np.s_[7]),
        ("0.weight", np.s_[:, 2]),
        ("0.weight", np.s_[:, :, 2, 0]),
        ("0.bias", np.s_[11]),
        ("3.weight", np.s_[:, 431]),
    ],
    ids=["output", "channel", "tap", "bias", "column"],
)
def test_the_bounds_refuse_one_missing_slice(precision, name, place):
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(20, 3, 8, 8)), generator.normal(size=(20, 9))
    layers = [nn.Conv2d(12, 3), nn.Tanh(), nn.Flatten(), nn.Dense(9)]

    def compute():
        model = hl.Model(layers, x.shape[1:], device="reference")
        model.train_step(x, y)
        return model.gradients()

    with interpreted_by(TensorCores, precision, True):
        actual = compute()
    assert_within_rounding(actual, compute, precision)
    actual[name] = actual[name].copy()
    actual[name][place] = 0
    with pytest.raises(AssertionError, match=f"explains:\n{name}"):
        assert_within_rounding(actual, compute, precision)
