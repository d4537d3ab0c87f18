"""A network's passes as nodes of PyTorch's autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hotloop._errors import InputError
from hotloop.torch._passes import Passes, Saved

Gradients = list[torch.Tensor | None]


class Options(NamedTuple):
    passes: Passes
    training: bool
    leading: torch.Size
    inputs: int
    weights: torch.Tensor | None = None  # an earlier call's copy, to compute with


class Call(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, options: Options, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The tensors are so many inputs, and then the weights."""
        passes, training, leading, count, copy = options
        inputs, weights, wanted = tensors[:count], tensors[count:], context.needs_input_grad[1:]
        outputs, saved = passes.forward(
            inputs, weights, leading, training, wanted if any(wanted) else None, copy
        )
        context.save_for_backward(saved.weights, saved.draws, *inputs)
        context.call = options, Saved(*saved[:4], None, None), weights
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *grad_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        copy, draws, *inputs = context.saved_tensors
        options, saved, weights = context.call
        saved = saved._replace(weights=copy, draws=draws)
        if not torch.is_grad_enabled():
            return None, *options.passes.backward(inputs, grad_outputs, saved)
        tensors = *inputs, *grad_outputs, *weights
        by_inputs = _differentiable(options, saved, tensors)
        by_weights: Gradients = [None] * len(weights)
        if any(_is_needed(node) for node, _ in context.next_functions[len(inputs) :]):
            with torch.no_grad():
                by_weights = options.passes.backward(inputs, grad_outputs, saved)[len(inputs) :]
        return (
            None,
            *by_inputs,
            *(g if g is None else _Final.apply(g, *tensors) for g in by_weights),
        )


def _differentiable(options: Options, saved: Saved, tensors: Sequence[torch.Tensor]) -> Gradients:
    """By the inputs, as the outputs of another call."""
    assert saved.wanted
    results: Gradients = [None] * options.inputs
    if by := tuple(index for index in range(options.inputs) if saved.wanted[index]):
        passes = options.passes.derivative(options.training, by)
        own = Options(passes, options.training, options.leading, passes.input_count, saved.weights)
        for index, gradient in zip(by, Call.apply(own, *tensors), strict=True):
            results[index] = gradient
    return results


def _is_needed(node: Any) -> bool:
    """`needs_input_grad` holds for the weights even if only the input's gradient was asked for."""
    try:
        return node is not None and bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # it is a leaf whose gradient `autograd.grad` returns
        return True


class _Final(torch.autograd.Function):
    """Ties a weight's gradient to all that it depends on, so that no derivative is silently 0."""

    @staticmethod
    def forward(context: Any, gradient: torch.Tensor, *causes: torch.Tensor) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(context: Any, *_: torch.Tensor) -> None:
        raise InputError(
            "a Module's gradient by its weights has no derivative, only that by its inputs; "
            "use its to_model().to_torch() instead"
        )
