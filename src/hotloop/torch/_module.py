"""`Module`: a model's layers inside PyTorch's autograd."""

import dataclasses
from typing import Any

import torch

from hotloop._errors import InputError
from hotloop._exchange.torch_changes import Watch
from hotloop._model.model import Model
from hotloop.optim._schedules import ScheduleState
from hotloop.torch._passes import Passes, Saved, precision_for

_MODAL = (torch.nn.Dropout, torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d)


class Module(torch.nn.Module):
    """The layers of `model`, with a copy of its weights, for any PyTorch loss and optimizer.

    It starts on the model's device and in training mode, and computes in the model's precision.
    Its `state_dict` is that of `model.to_torch()`.
    """

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise InputError(f"Module takes a hotloop.Model, not {type(model).__name__}")
        super().__init__()
        # The children only hold the weights. They are never called.
        for name, child in model.to_torch().named_children():
            self.add_module(name, child)
        self._start = dataclasses.replace(
            model._snapshot(), learned=None, schedule_state=ScheduleState()
        )
        self._threads, self._plan = model._threads, model._plan
        self._places = [each.name.split(".") for each in self._start.network.saved]
        self._modal = [each for each in self.modules() if isinstance(each, _MODAL)]
        self._watch = Watch(self)
        self._passes: dict[tuple[torch.device, torch.dtype], Passes] = {}
        self.train()
        if model.device.startswith("cuda"):
            self.to(model.device)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_passes": {}}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """From (..., *input_shape) to (..., *output_shape)."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._forward)(x)
        return self._forward(x)

    def _forward(self, x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, torch.Tensor):
            raise InputError(f"x must be a torch.Tensor, not {type(x).__name__}")
        if torch.jit.is_tracing():
            raise InputError("a Module cannot be traced; trace its to_model().to_torch() instead")
        network, weights = self._start.network, self._weights()
        leading = x.dim() - len(network.input_shape)
        if leading < 0 or x.shape[leading:] != network.input_shape:
            raise InputError(
                f"x has shape {tuple(x.shape)}, but the module takes rows of {network.input_shape}"
            )
        if any(each.training != self.training for each in self._modal):
            raise InputError("a Module trains or evaluates as a whole; call train or eval on it")
        passes = self._passes_for(x, weights)
        x = x if x.dtype == passes.dtype else x.to(passes.dtype)
        for each in self._modal if self.training else ():
            if not isinstance(each, torch.nn.Dropout):
                each.num_batches_tracked.add_(1)
        return _Pass.apply(passes, self.training, x, *weights)

    def _weights(self) -> list[torch.Tensor]:
        """Looked up at each call, since PyTorch has many ways to replace a parameter."""
        if change := self._watch.change():
            raise InputError(f"only a Module's weights can change, but {change}")
        weights = []
        for *path, name in self._places:
            owner = self
            for step in path:
                owner = owner._modules[step]
            found = owner._parameters.get(name)  # several times quicker than `getattr`
            weights.append(getattr(owner, name) if found is None else found)
        return weights

    def _passes_for(self, x: torch.Tensor, weights: list[torch.Tensor]) -> Passes:
        dtype = weights[0].dtype if weights else torch.promote_types(x.dtype, torch.float32)
        if weights and weights[0].device != x.device:
            raise InputError(f"x is on {x.device}, and the module on {weights[0].device}")
        if (key := (x.device, dtype)) not in self._passes:
            with torch.inference_mode(False):  # its tensors also serve later calls
                self._passes.setdefault(key, Passes(self._start, *key, self._threads, self._plan))
        return self._passes[key]

    def to_model(self, device: str = "auto") -> Model:
        """A `Model` with a copy of the present weights, and an optimizer that starts anew."""
        start, weights = self._start, self._weights()
        if weights:
            precision = precision_for(weights[0].dtype, start.precision)
            start = dataclasses.replace(start, precision=precision)
        model = Model._restore(start, device, self._threads)
        names = map(".".join, self._places)
        arrays = (weight.detach().to("cpu", torch.float64).numpy(force=True) for weight in weights)
        model.set_weights(dict(zip(names, arrays, strict=True)))
        return model


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, passes: Passes, training: bool, x: torch.Tensor, *weights: torch.Tensor
    ) -> torch.Tensor:
        output, saved = passes.forward(x, weights, training)
        context.save_for_backward(x, saved.weights, saved.draws)
        context.passes, context.training, context.call = passes, training, saved.call
        return output

    @staticmethod
    def backward(context: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise InputError("a Module has no second derivatives, which create_graph=True is for")
        x, weights, draws = context.saved_tensors
        saved = Saved(context.training, context.call, weights, draws)
        return (
            None,
            None,
            *context.passes.backward(x, grad_output, saved, context.needs_input_grad[2]),
        )
