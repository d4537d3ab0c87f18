"""A sweep in PyTorch: stacked weights, batched matmuls, and Adam with a rate for each member.

PyTorch's own Adam takes one rate for a whole tensor, and a tensor for each member would be slow.
"""

import torch

from benchmarks.workloads import Workload

_BETAS = 0.9, 0.999
_EPSILON = 1e-8


class StackedNetwork:
    """Weights are [member, inputs, outputs], and biases [member, 1, outputs]."""

    def __init__(self, workload: Workload, device: str) -> None:
        self._members = workload.members
        arrays = list(workload.initial_weights().values())
        self._layers = [
            [
                torch.from_numpy(array.copy()).to(device).requires_grad_()
                for array in (weight.swapaxes(1, 2), bias.reshape(self._members, 1, -1))
            ]
            for weight, bias in zip(arrays[::2], arrays[1::2], strict=True)
        ]
        self.parameters = [parameter for layer in self._layers for parameter in layer]

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """The sum of the members' mean squared errors, on a batch that they share."""
        x = x.expand(self._members, -1, -1)
        for index, (weight, bias) in enumerate(self._layers):
            x = torch.bmm(x.relu() if index else x, weight) + bias
        return self._members * torch.nn.functional.mse_loss(x, y.expand_as(x))


class FusedStackedAdam:
    """The fused kernel computes each step for a rate of 1, and a second one scales and adds it."""

    def __init__(
        self, parameters: list[torch.Tensor], rates: torch.Tensor, capturable: bool
    ) -> None:
        self._parameters = parameters
        # In full, since `_foreach` functions are one kernel only if nothing is broadcast.
        self._rates = [rates.view(-1, 1, 1).expand_as(each).contiguous() for each in parameters]
        self._directions = [torch.zeros_like(each) for each in parameters]
        # A decay of 1 erases the last direction.
        self._adam = torch.optim.AdamW(
            self._directions, 1.0, _BETAS, _EPSILON, 1.0, fused=True, capturable=capturable
        )

    def step(self) -> None:
        for direction, parameter in zip(self._directions, self._parameters, strict=True):
            direction.grad = parameter.grad
        self._adam.step()
        with torch.no_grad():
            torch._foreach_addcmul_(self._parameters, self._directions, self._rates)


class TraceableStackedAdam:
    """Adam written out, in the `_foreach` functions that `torch.compile` joins into one kernel."""

    def __init__(self, parameters: list[torch.Tensor], rates: torch.Tensor) -> None:
        self._parameters = parameters
        self._rates = rates.view(-1, 1, 1)
        self._means = [torch.zeros_like(each) for each in parameters]
        self._squares = [torch.zeros_like(each) for each in parameters]
        self._steps = torch.zeros((), device=rates.device)

    def step(self) -> None:
        gradients = [parameter.grad for parameter in self._parameters]
        with torch.no_grad():
            self._steps.add_(1)
            torch._foreach_lerp_(self._means, gradients, 1 - _BETAS[0])
            torch._foreach_mul_(self._squares, _BETAS[1])
            torch._foreach_addcmul_(self._squares, gradients, gradients, 1 - _BETAS[1])
            mean_bias, square_bias = (1 - beta**self._steps for beta in _BETAS)
            roots = torch._foreach_sqrt(self._squares)
            torch._foreach_mul_(roots, [square_bias.rsqrt()] * len(roots))
            torch._foreach_add_(roots, _EPSILON)
            changes = torch._foreach_div(self._means, roots)
            torch._foreach_mul_(changes, [self._rates / mean_bias] * len(changes))
            torch._foreach_sub_(self._parameters, changes)
