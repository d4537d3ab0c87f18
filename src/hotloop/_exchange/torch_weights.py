"""A PyTorch module's parameters and buffers as a model's weights."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hotloop._exchange.torch_built_ins import BATCH_NORMS
from hotloop._exchange.torch_capture import refusal
from hotloop._exchange.torch_changes import has_gradient_hooks
from hotloop._graph.values import FrozenArray, Role
from hotloop.nn._scope import Initial, WeightSpec, joined
from hotloop.nn.init import Normal, Uniform

_PLAIN_TENSORS = torch.Tensor, torch.nn.Parameter
_LINEAR = torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.ConvTranspose2d
_NORMS = (*BATCH_NORMS.values(), torch.nn.LayerNorm, torch.nn.RMSNorm, torch.nn.GroupNorm)
# A file holds the initial values of a frozen parameter up to this size, beside its present ones.
_MOST_KEPT_VALUES = 256


class Weights:
    """A tensor with several names has its first. A buffer is a weight that is not trained."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}
        self.specs: dict[str, WeightSpec] = {}
        self.names: dict[int, str] = {}  # by the tensor's `id`
        self.frozen: list[str] = []
        self._places: dict[tuple[torch.device, int], str] = {}
        for path, owner in module.named_modules():
            for key, tensor in (owner._parameters | owner._buffers).items():
                if tensor is None or id(tensor) in self.names:
                    continue
                if problem := _problem_with(tensor) or self._add(path, owner, key, tensor):
                    raise refusal(path, type(owner).__name__, f"its {key} {problem}")

    def _add(self, path: str, owner: torch.nn.Module, key: str, tensor: torch.Tensor) -> str:
        """Returns what is wrong with it, if anything."""
        name, is_parameter = joined(path, key), key in owner._parameters
        if not tensor.is_floating_point() or not tensor.numel():
            return ""  # a constant, such as a mask or positions
        if not is_parameter and (
            key in owner._non_persistent_buffers_set or not tensor.isfinite().all()
        ):
            return ""
        if not is_parameter and tensor.requires_grad:
            return "is a buffer that requires a gradient"
        if (other := self._places.setdefault((tensor.device, tensor.data_ptr()), name)) != name:
            return f"shares its memory with {other}; to tie them, use one Parameter for both"
        real = torch.promote_types(tensor.dtype, torch.float32)
        array = self.arrays[name] = tensor.detach().to("cpu", real).numpy(force=True)
        if not np.isfinite(array).all():
            return "is not all finite"
        role = (Role.BIAS if key == "bias" else Role.WEIGHT) if is_parameter else Role.RUNNING
        self.specs[name] = WeightSpec(
            array.shape, role, _initial(owner, key, array, tensor.requires_grad)
        )
        self.names[id(tensor)] = name
        self.frozen += [name] * (is_parameter and not tensor.requires_grad)
        return ""


def _problem_with(tensor: torch.Tensor) -> str:
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        return "is lazy; call the module once first"
    if tensor.is_meta or tensor.is_complex():
        return "has no real values"
    if type(tensor) not in _PLAIN_TENSORS or tensor.layout != torch.strided:
        return "is sparse or of a subclass of Tensor"
    return "has hooks; remove them first" if has_gradient_hooks(tensor) else ""


def _initial(owner: torch.nn.Module, key: str, array: NDArray[Any], trains: bool) -> Initial:
    """For a new seed: as PyTorch starts it, or else values like those that it has."""
    if key in ("weight", "bias") and (weight := owner._parameters.get("weight")) is not None:
        if isinstance(owner, _LINEAR):
            return Uniform(1 / math.sqrt(math.prod(weight.shape[1:])))
        if isinstance(owner, torch.nn.Embedding):
            return Normal()
    if isinstance(owner, _NORMS) and key in ("weight", "bias", "running_mean", "running_var"):
        return float(key in ("weight", "running_var"))
    if isinstance(owner, torch.nn.MultiheadAttention) and "proj_" in key:
        return Uniform(math.sqrt(6 / sum(array.shape))) if array.ndim == 2 else 0.0
    if array.min() == array.max():
        return float(array.flat[0])
    if key in owner._buffers or (not trains and array.size <= _MOST_KEPT_VALUES):
        return FrozenArray(array, np.float64)
    return Normal(math.sqrt(np.square(array, dtype=np.float64).mean()))
