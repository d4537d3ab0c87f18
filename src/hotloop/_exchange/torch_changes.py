"""The ways in which a PyTorch module can come to compute something else than its type says."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import torch

_CALLED_METHODS = ("forward", "_call_impl", "_conv_forward")
_HOOKS = itemgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)


def has_hooks(module: torch.nn.Module) -> bool:
    return any(_HOOKS(vars(module)))


def has_global_hooks() -> bool:
    registry = torch.nn.modules.module
    return bool(
        registry._global_forward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_backward_hooks
        or registry._global_backward_pre_hooks
    )


def has_gradient_hooks(weight: torch.Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def has_own_call(module: torch.nn.Module) -> bool:
    kind = type(module)
    return (
        not vars(module).keys().isdisjoint(_CALLED_METHODS)
        # A `GraphModule`'s only adds to its errors.
        or not (kind.__call__ is torch.nn.Module.__call__ or issubclass(kind, torch.fx.GraphModule))
        or kind._call_impl is not torch.nn.Module._call_impl
    )


@contextmanager
def in_mode(module: torch.nn.Module, training: bool) -> Iterator[None]:
    before = [(each, each.training) for each in module.modules()]
    try:
        module.train(training)
        yield
    finally:
        module.train(before[0][1])
        for each, was_training in before:
            each.training = was_training


def with_own_modes(module: torch.nn.Module) -> set[torch.nn.Module]:
    """Those inside it that a `train` method of the user's keeps from following its mode."""
    found = set()
    for training in (True, False):
        with in_mode(module, training):
            found |= {each for each in module.modules() if each.training != training}
    return found


class Watch:
    """Notices changes to the modules inside one, other than to their weights."""

    def __init__(self, root: torch.nn.Module) -> None:
        # Not `root` itself, which would then keep its memory until a garbage collection.
        self._children, self._first_children = root._modules, dict(root._modules)
        self._modules = [
            (name, each, type(each), dict(each._modules), _options(each))
            for name, each in root.named_modules()
        ][1:]

    def change(self) -> str | None:
        """It runs at each call, so it reads the modules' dicts: their attributes are far slower."""
        if self._children != self._first_children:
            return "its layers were replaced"
        for name, module, kind, children, options in self._modules:
            now = vars(module)
            if now["_modules"] != children:
                return f"the layers in {name} were replaced"
            is_plain = type(module) is kind and now.keys().isdisjoint(_CALLED_METHODS)
            if any(_HOOKS(now)) or (not is_plain and has_own_call(module)):
                return f"layer {name} has a hook or a forward of its own"
            for option, value in options:
                if now[option] != value:
                    return f"layer {name} has a new {option}"
        return None


def _options(module: torch.nn.Module) -> list[tuple[str, Any]]:
    names = getattr(module, "__constants__", ())
    return [(name, value) for name, value in vars(module).items() if name in names]
