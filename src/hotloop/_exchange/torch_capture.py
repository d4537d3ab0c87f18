"""Captures what a PyTorch module does, by `torch.export`, and refuses what that would leave out."""

import contextlib
import io
import pickle
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from hotloop._errors import InputError
from hotloop._exchange.torch_changes import in_mode
from hotloop._exchange.torch_operations import checked_ids
from hotloop._graph.traced.nodes import Packing
from hotloop._graph.traced.origins import users_line, users_line_of
from hotloop.nn._scope import joined, values_in

# Beyond this, PyTorch picks other kernels on a GPU, which would count as a branch.
_MOST_ROWS = 65535
_EXAMPLE_ROWS = 3


@torch.library.custom_op("hotloop::mark", mutates_args=())
def _mark(tensors: list[torch.Tensor], number: int) -> None:
    """Puts a `Mark` or the user's line into the graph. An operator needs a tensor: the first."""


@torch.library.custom_op("hotloop::ids", mutates_args=())
def _ids(x: torch.Tensor) -> torch.Tensor:
    """An input has no type in hotloop. Unlike `long`, this leaves a fraction to be refused."""
    return x.long()


@torch.library.custom_op("hotloop::checked_ids", mutates_args=())
def _checked_ids(x: torch.Tensor, count: int) -> torch.Tensor:
    """So that a module that `to_torch` has made keeps its checks on the way back."""
    return checked_ids(x, count).clone()


_checked_ids.register_fake(lambda x, count: torch.empty_like(x))
_mark.register_fake(lambda tensors, number: None)
_ids.register_fake(lambda x: torch.empty_like(x, dtype=torch.int64))

# The place of the ids among each function's arguments.
_TAKING_IDS = {
    functional.embedding: 0,
    functional.one_hot: 0,
    torch.Tensor.__getitem__: 1,
    **dict.fromkeys((torch.index_select, torch.Tensor.index_select), 2),
    **dict.fromkeys((torch.gather, torch.Tensor.gather), 2),
}
_ON_GRADIENTS = torch.Tensor.register_hook, torch.Tensor.backward, torch.autograd.grad


class Mark(NamedTuple):
    """A module is called with the marked tensors, or returns them."""

    path: str
    kind: str  # the name of its class
    returns: bool
    is_whole: bool  # there is nothing besides those tensors
    packing: Packing = None


class Capture(NamedTuple):
    program: Any  # whose outputs are a flat tuple, and whose weights' names start with "module."
    tensors: Mapping[str, torch.Tensor]  # the module's parameters and buffers, by every name
    marks: Sequence[Mark | str]
    packing: Packing


def captured(
    module: torch.nn.Module, shapes: Sequence[tuple[int, ...]], like: torch.Tensor, training: bool
) -> Capture:
    """For inputs of the type and on the device of `like`, and any number of rows."""
    observer, batch = _Observer(), torch.export.Dim("batch", max=_MOST_ROWS)
    probe, whole = _Probe(module, observer.run), ("", type(module).__name__)
    with in_mode(module, training), _quietly(), torch.inference_mode(False), torch.enable_grad():
        inputs = tuple(like.new_zeros((_EXAMPLE_ROWS, *shape)).requires_grad_() for shape in shapes)
        try:
            program = torch.export.export(
                probe, (inputs,), dynamic_shapes=(({0: batch},) * len(inputs),), strict=False
            )
        except MemoryError:
            raise
        except Exception as error:
            path, kind = observer.running[-1] if observer.running else whole
            raise refusal(path, kind, _problem(error), users_line_of(error)) from error
        if _functions_for_one_row(module, inputs) not in (None, observer.functions):
            raise refusal(*whole, "it decides by the batch's size, and treats a single row apart")
    for name in observer.replaced:
        if f"module.{name}" in program.constants:
            raise refusal(*whole, f"it keeps {name} from one call for the next")
    named = module.named_parameters, module.named_buffers
    tensors = {name: tensor for each in named for name, tensor in each(remove_duplicate=False)}
    return Capture(program, tensors, observer.marks, observer.packing)


def _functions_for_one_row(
    module: torch.nn.Module, inputs: Sequence[torch.Tensor]
) -> list[Any] | None:
    """`torch.export` takes it that a batch has two rows or more. None if one is an error."""
    observer, device = _Observer(), inputs[0].device
    probe, rows = _Probe(module, observer.run), tuple(each[:1] for each in inputs)
    buffers = {name: buffer.clone() for name, buffer in probe.named_buffers()}
    attributes = [(vars(each), vars(each).copy()) for each in module.modules()]
    with torch.random.fork_rng(devices=[device] * (device.type == "cuda")):
        try:
            torch.func.functional_call(probe, buffers, (rows,))
        except (ValueError, RuntimeError, IndexError):  # as a BatchNorm's in training
            return None
        finally:
            for now, before in attributes:
                now.clear()
                now.update(before)
    return observer.functions


def refusal(path: str, kind: str, problem: object, line: str = "") -> InputError:
    title = f"module {path}, {kind}," if path else f"the {kind}"
    return InputError(f"{title} cannot be converted: {problem}" + f". See {line}" * bool(line))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """`torch.export` prints its unfinished graph before it raises, and gives advice on itself."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        yield


def _problem(error: Exception) -> str:
    message = str(error).strip().partition("\n")[0].rstrip(".")
    if isinstance(error, InputError):
        return message
    if "DataDependent" in type(error).__name__:
        return "it decides by a tensor's values; use torch.where"
    if "Constraints violated" in message:
        return "it works only for some batch sizes, or decides by the batch's size"
    if "leaf Variable" in message:
        return "it writes in place to its input or to a weight"
    return f"{type(error).__name__}: {message}"


class _Probe(torch.nn.Module):
    """`torch.export` puts a module's attributes back afterwards, so the findings are elsewhere."""

    def __init__(self, module: torch.nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self._run = module, run

    def forward(self, inputs: tuple[torch.Tensor, ...]) -> Any:
        return self._run(self.module, inputs)


class _Observer(torch.overrides.TorchFunctionMode):
    """Runs the module once, on the stand-ins for tensors that `torch.export` gives it."""

    def __init__(self) -> None:
        super().__init__()
        self.marks: list[Mark | str] = []
        self.packing: Packing = None
        self.functions: list[Any] = []  # those that it called, and that gave a tensor
        self.running: list[tuple[str, str]] = []  # the paths and kinds of the calls under way
        self.replaced: list[str] = []  # tensors that are plain attributes
        self._first: torch.Tensor | None = None
        # The graph's own stack traces have only the methods that are named "forward".
        self._line = self._callers_line = ""

    def run(self, module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> Any:
        attributes, generators = _attributes(module), _states_of_generators()
        self._first, self._callers_line = inputs[0], users_line()
        with contextlib.ExitStack() as hooks:
            for path, each in module.named_modules():
                enter, leave = (partial(f, path) for f in (self._enter, self._leave))
                hooks.enter_context(each.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(each.register_forward_hook(leave))
            with self:
                outputs, self.packing = values_in(module(*inputs))
        if not outputs or not all(isinstance(each, torch.Tensor) for each in outputs):
            raise InputError("it must return a tensor, or a tuple or dict of nothing but tensors")
        if generators != _states_of_generators():
            raise InputError("it draws from Python's or NumPy's generator; use torch.rand")
        self._compare(attributes, _attributes(module))
        _require_plain_gradients(outputs)
        return tuple(outputs)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _ON_GRADIENTS:
            raise InputError(f"it calls {function.__name__}")
        if torch.is_inference_mode_enabled():
            raise InputError("it uses inference_mode; use no_grad")
        if (line := users_line()) != self._line:
            self._line = line
            self._put("" if line == self._callers_line else line)
        if function == torch.Tensor.data.__get__:
            return args[0].detach()
        if function == torch.Tensor.data.__set__:
            raise InputError("it writes to a tensor's data")
        if function is torch._is_all_true:  # a distribution checks its arguments
            return True
        if function is checked_ids:
            return _checked_ids(args[0].detach(), args[1])
        ids = args[place] if (place := _TAKING_IDS.get(function, len(args))) < len(args) else None
        if isinstance(ids, torch.Tensor) and ids.is_floating_point():
            args = (*args[:place], _ids(ids.detach()), *args[place + 1 :])
        result = function(*args, **kwargs or {})
        self.functions += [function] * isinstance(result, torch.Tensor)
        return result

    def _enter(self, path: str, module: Any, args: Any, kwargs: Any) -> None:
        self.running.append((path, type(module).__name__))
        self._mark(Mark(*self.running[-1], False, not kwargs), args)

    def _leave(self, path: str, module: Any, args: Any, result: Any) -> None:
        values, packing = values_in(result)
        self._mark(Mark(*self.running.pop(), True, True, packing), values)

    def _mark(self, mark: Mark, values: Sequence[Any]) -> None:
        tensors = [each for each in values if isinstance(each, torch.Tensor)]
        if len(tensors) < len(values):
            mark = mark._replace(is_whole=False, packing=len(tensors))
        self._put(mark, tensors)

    def _put(self, mark: Mark | str, tensors: Sequence[torch.Tensor] = ()) -> None:
        self.marks.append(mark)
        _mark([self._first, *tensors], len(self.marks) - 1)

    def _compare(self, before: Mapping[Any, Any], after: Mapping[Any, Any]) -> None:
        for (name, is_registered), old in before.items():
            new = after.get((name, is_registered))
            if isinstance(old, torch.Tensor) and not is_registered:
                self.replaced += [name] * (new is not old)
            elif new is not old and (is_registered or type(new) is not type(old) or new != old):
                raise InputError(f"it changes {name} as it runs")


def _attributes(module: torch.nn.Module) -> dict[tuple[str, bool], Any]:
    """The numbers and the tensors, by name and by whether they are parameters or buffers."""
    return {
        (joined(path, key), is_registered): value
        for path, each in module.named_modules()
        for is_registered, values in ((False, vars(each)), (True, each._buffers | each._parameters))
        for key, value in values.items()
        if isinstance(value, int | float | torch.Tensor)
    }


def _states_of_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _require_plain_gradients(outputs: Sequence[torch.Tensor]) -> None:
    """Of a `torch.autograd.Function`, the graph has only the forward pass."""
    seen, pending = {None}, [each.grad_fn for each in outputs]
    while pending:
        if (step := pending.pop()) not in seen:
            if isinstance(step, torch.autograd.function.BackwardCFunction):
                name = type(step).__name__.removesuffix("Backward")
                raise InputError(f"{name} is an autograd.Function, with a backward pass of its own")
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
