"""The table of rules for PyTorch's operators (ATen), with those that work element by element.

A rule is NumPy on traced tensors. Its parameters have the names in the operator's schema, but `x`
for "self" and "input". An argument that it lacks must have its default. It may also take the
result's `shape` and `dtype`, and the names of the `frozen` weights.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hotloop import nn, random
from hotloop._errors import InputError
from hotloop._graph.traced import building as build
from hotloop._graph.traced.tensor import on_nodes

Rule = Callable[..., Any]

RULES: dict[str, Rule] = {}


def add_rule(names: str, rule: Rule) -> None:
    RULES.update(dict.fromkeys(names.split(), rule))


def implements(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        add_rule(names, rule)
        return rule

    return register


def _unary(function: Rule) -> Rule:
    return lambda x: function(x)


def _binary(function: Rule) -> Rule:
    return lambda x, other: function(x, other)


def times(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


_AS_NUMPYS_OF_ONE = (
    "abs absolute negative positive reciprocal square sqrt exp exp2 expm1 log log2 log10 log1p "
    "sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh arcsin arccos arctan arcsinh "
    "arccosh arctanh floor ceil trunc isnan isinf isfinite logical_not bitwise_not deg2rad rad2deg"
)
_AS_NUMPYS_OF_TWO = (
    "maximum minimum fmod remainder floor_divide copysign hypot logaddexp "
    "logical_and logical_or logical_xor"
)
RULES.update({name: _unary(getattr(np, name)) for name in _AS_NUMPYS_OF_ONE.split()})
RULES.update({name: _binary(getattr(np, name)) for name in _AS_NUMPYS_OF_TWO.split()})
for _name in ("relu", "sigmoid", "silu", "erf"):
    RULES[_name] = _unary(getattr(nn, _name))
for _names, _function in {
    "mul multiply": np.multiply,
    "true_divide": np.divide,
    "eq": np.equal,
    "ne not_equal": np.not_equal,
    "lt less": np.less,
    "le less_equal": np.less_equal,
    "gt greater": np.greater,
    "ge greater_equal": np.greater_equal,
    "atan2 arctan2": np.arctan2,
    "and iand bitwise_and": np.bitwise_and,
    "or ior bitwise_or": np.bitwise_or,
    "xor ixor bitwise_xor": np.bitwise_xor,
}.items():
    add_rule(_names, _binary(_function))

add_rule("add", lambda x, other, alpha=1: x + times(other, alpha))
add_rule("sub subtract", lambda x, other, alpha=1: x - times(other, alpha))
add_rule("rsub", lambda x, other, alpha=1: other - times(x, alpha))
add_rule("neg", lambda x: -x)
add_rule("pow", lambda x, exponent: np.power(x, exponent))
add_rule("rsqrt", lambda x: 1 / np.sqrt(x))
add_rule("round", lambda x: np.rint(x))
add_rule("sign sgn", lambda x: np.where(np.isnan(x), 0, np.sign(x)))
add_rule("detach", _unary(nn.stop_gradient))
add_rule("special_expit", _unary(nn.sigmoid))
add_rule("clamp clip clamp_min clamp_max", lambda x, min=None, max=None: np.clip(x, min, max))
add_rule("where", lambda condition, x, other: np.where(condition, x, other))
add_rule("masked_fill", lambda x, mask, value: np.where(mask, value, x))
add_rule("lerp", lambda x, end, weight: x + weight * (end - x))
add_rule("addcmul", lambda x, tensor1, tensor2, value: x + times(tensor1, value) * tensor2)
add_rule("addcdiv", lambda x, tensor1, tensor2, value: x + times(tensor1, value) / tensor2)
add_rule("leaky_relu", lambda x, negative_slope: nn.leaky_relu(x, negative_slope))
add_rule("log_sigmoid", lambda x: -nn.softplus(-x))
add_rule("mish", lambda x: x * np.tanh(nn.softplus(x)))
add_rule("relu6", lambda x: _hardtanh(x, 0, 6))
add_rule("hardsigmoid", lambda x: _hardtanh(x + 3, 0, 6) / 6)
add_rule("hardswish", lambda x: x * _hardtanh(x + 3, 0, 6) / 6)
add_rule("selu", lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805))
add_rule("celu", lambda x, alpha: _elu(x, alpha, 1, 1 / alpha))


@implements("div divide")
def _divide(x: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return x // other
    return np.trunc(x / other) if rounding_mode else x / other


@implements("hardtanh")
def _hardtanh(x: Any, min_val: float, max_val: float) -> Any:
    """Unlike `clamp`, it has no gradient at its bounds."""
    return np.where(x <= min_val, min_val, np.where(x >= max_val, max_val, x))


@implements("elu")
def _elu(x: Any, alpha: float, scale: float, input_scale: float = 1) -> Any:
    below = np.expm1(times(np.where(x > 0, 0, x), input_scale))
    return times(np.where(x > 0, x, times(below, alpha)), scale)


@implements("gelu")
def _gelu(x: Any, approximate: str) -> Any:
    if approximate == "none":
        return nn.gelu(x)
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@implements("softplus")
def _softplus(x: Any, beta: float, threshold: float) -> Any:
    scaled = times(x, beta)
    return np.where(scaled > threshold, x, times(nn.softplus(scaled), 1 / beta))


@implements("prelu")
def _prelu(x: Any, weight: Any) -> Any:
    return np.where(x > 0, x, x * weight.reshape(-1, *[1] * (x.ndim - 2)))


@implements("glu")
def _glu(x: Any, dim: int) -> Any:
    value, gate = np.split(x, 2, axis=dim)
    return value * nn.sigmoid(gate)


@implements("binary_cross_entropy_with_logits")
def _binary_cross_entropy(x: Any, target: Any, reduction: int) -> Any:
    # A new tensor, since ours would start from the logits of a sigmoid.
    return _reduced(nn.binary_cross_entropy(x.reshape(x.shape), target), reduction)


@implements("cross_entropy_loss")
def _cross_entropy(x: Any, target: Any, weight: Any, reduction: int, label_smoothing: float) -> Any:
    if weight is not None and reduction == 1:
        raise InputError("hotloop has no weighted mean there")
    losses = nn.cross_entropy(
        x.reshape(x.shape), target, label_smoothing=label_smoothing, class_weights=weight
    )
    return _reduced(losses, reduction)


def _reduced(losses: Any, reduction: int) -> Any:
    return (np.copy, np.mean, np.sum)[reduction](losses)


# New tensors, and random ones. These rules have no `x`, of which only the shape would count.
def _full(shape: Any, value: Any) -> Any:
    return on_nodes(lambda v, s: build.broadcast(v, build.shape_argument(s)), value, shape)


add_rule(
    "zeros zeros_like new_zeros zero empty empty_like new_empty", lambda shape: _full(shape, 0)
)
add_rule("ones ones_like new_ones", lambda shape: _full(shape, 1))
add_rule("full full_like new_full", lambda shape, fill_value: _full(shape, fill_value))
add_rule("fill", lambda shape, value: _full(shape, value))
add_rule("scalar_tensor", lambda shape, s: _full(shape, s))
add_rule("copy", lambda shape, src: _full(shape, src))
add_rule("rand rand_like uniform", lambda shape, low=0, to=1: random.uniform(shape, low, to))
add_rule("randn randn_like", lambda shape: random.normal(shape))
# PyTorch's has no gradient by its parameters.
add_rule("normal", lambda shape, mean, std: nn.stop_gradient(random.normal(shape, mean, std)))
add_rule("bernoulli", lambda shape, x, p=None: random.uniform(shape) < (x if p is None else p))


@implements("dropout")
def dropout(x: Any, p: float, train: bool, like: Any = None) -> Any:
    if not train or p == 0:
        return x
    mask = random.bernoulli_like(x if like is None else like, 1 - p)
    return x * mask * (1 / (1 - p) if p < 1 else 0.0)


@implements("feature_dropout")
def _feature_dropout(x: Any, p: float, train: bool) -> Any:
    return dropout(x, p, train, x[(slice(None), slice(None), *[slice(1)] * (x.ndim - 2))])
