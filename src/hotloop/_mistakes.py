"""Adds the hints of `_hints` to the errors for a missing attribute or a wrong call.

It acts only once a lookup or a call has failed, and the errors keep Python's types. Type checkers
see none of it, so they still report the mistakes.
"""

import ast
import dis
import functools
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import FrozenInstanceError, is_dataclass
from typing import Any, NoReturn, ParamSpec, TypeVar

from hotloop import _hints as hints
from hotloop._errors import InputError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_LONGEST_VALUE = 60


def with_hint(message: str, hint: str | None) -> str:
    return f"{message}. {hint}" if hint else message


def hint_in_trace(error: Exception, message: str) -> str | None:
    """Where it was raised comes first, since PyTorch's own messages mislead about our tensors."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    by_function = (
        hint
        for frame in frames
        for key, hint in hints.IN_FUNCTIONS.items()
        if re.fullmatch(key, f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}")
    )
    by_message = (hint for key, hint in hints.IN_TRACES.items() if re.search(key, message))
    return next(by_function, None) or next(by_message, None)


def first_parameter(function: Callable[..., Any]) -> str | None:
    """Its name, which may show what the user expects to get there."""
    try:
        return next(iter(inspect.signature(function).parameters), None)
    except (TypeError, ValueError):  # a built-in function may have no signature
        return None


def missing_attribute(owner: str, name: str, message: str) -> AttributeError:
    if hint := hints.ATTRIBUTES[owner].get(name):
        return AttributeError(with_hint(message, hint), name=name)  # so Python adds no guess
    return AttributeError(message)


def explain_attributes(module: str, *classes: type) -> None:
    """Give the module and those classes a `__getattr__` that raises with a hint."""

    def of_module(name: str) -> NoReturn:
        caller, hint = inspect.currentframe().f_back, hints.ATTRIBUTES[module].get(name)  # type: ignore[union-attr]
        # `from module import name` would replace an AttributeError, and so lose the hint.
        if hint and caller and dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM":
            raise ImportError(f"cannot import name {name!r} from {module!r}. {hint}", name=module)
        raise missing_attribute(module, name, f"module {module!r} has no attribute {name!r}")

    def of_object(self: object, owner: str, name: str) -> NoReturn:
        message = f"{type(self).__name__!r} object has no attribute {name!r}"
        raise missing_attribute(owner, name, message)

    vars(sys.modules[module])["__getattr__"] = of_module
    for kind in classes:
        kind.__getattr__ = functools.partialmethod(of_object, kind.__name__)  # type: ignore[attr-defined]


def explain_classes(module: str) -> None:
    """Explain wrong calls of the classes that the module exports, and assignments to them."""
    names = vars(sys.modules[module])
    for name in names["__all__"]:
        if isinstance(kind := names[name], type) and "__init__" in vars(kind):
            title = f"{module.removeprefix('hotloop.')}.{name}"
            kind.__init__ = explained(title, kind)(vars(kind)["__init__"])  # type: ignore[misc]
            if is_dataclass(kind):  # they are all frozen
                kind.__setattr__ = _explained_assignment(kind.__setattr__)  # type: ignore[method-assign]


def _explained_assignment(assign: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(assign)
    def explaining(self: object, name: str, value: object) -> None:
        try:
            assign(self, name, value)
        except FrozenInstanceError as error:
            raise FrozenInstanceError(with_hint(str(error), hints.READ_ONLY.get(name))) from None

    return explaining


def explained(
    title: str, kind: type | None = None
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """A decorator for a function or a method, which `check_call` explains if it fails."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def explaining(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            try:
                return function(*args, **kwargs)
            except TypeError:
                check_call(title, function, args, kwargs, kind)
                raise

        return explaining

    return decorate


def check_call(
    title: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    kind: type | None = None,
) -> None:
    """Raise a TypeError with a hint, if the arguments do not fit the function.

    A method's `args` begin with `self`. `kind` is the class, if the method is a constructor that is
    cheap enough to try hints with.
    """
    parameters = list(inspect.signature(function).parameters.values())
    if parameters and parameters[0].name == "self":
        parameters, args = parameters[1:], args[1:]
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        unknown = [name for name in kwargs if name not in signature.parameters]
        fault = f"got an unexpected keyword argument {unknown[0]!r}" if unknown else str(error)
        hint = (
            (kind and _translations(title, kind, signature, args, kwargs))
            or _advice(title, [*unknown, *_other_faults(signature, args, kwargs)])
            or f"It takes {signature}"
        )
        raise TypeError(with_hint(f"{title}: {fault}", hint)) from None


def _other_faults(
    signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[str]:
    """The arguments that are missing, or "*" for too many positional ones."""
    known = {name: value for name, value in kwargs.items() if name in signature.parameters}
    try:
        given = signature.bind_partial(*args, **known).arguments
    except TypeError:
        return ["*"]
    required = (each for each in signature.parameters.values() if each.default is each.empty)
    return [each.name for each in required if each.name not in given]


def _advice(title: str, names: Sequence[str]) -> str:
    known = hints.ARGUMENTS.get(title.partition(".")[0], {}) | hints.ARGUMENTS.get(title, {})
    found = dict.fromkeys(known[name] for name in names if name in known)
    # One hint may end with another.
    return ". ".join(hint for hint in found if sum(hint in other for other in found) == 1)


def _translations(
    title: str,
    kind: type,
    signature: inspect.Signature,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> str:
    """The call in hotloop's terms. If it fits several libraries, each reading is named."""
    found = {
        translation: ", ".join(list(given)[: len(args)])
        for given in _readings(title, signature, args, kwargs)
        if (translation := _translation(title, kind, signature, given))
    }
    if len(found) == 1:
        return next(iter(found))
    return ". ".join(f"If you mean ({names}): {text}" for text, names in found.items())


def _readings(
    title: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """The arguments by name, for each order of positional ones that they fit."""
    orders = [list(signature.parameters)]
    orders += (order.split() for order in hints.POSITIONS.get(title, ()))
    if "*" in _other_faults(signature, args, kwargs):  # so the order cannot be ours
        del orders[0]
    for order in orders:
        given = dict(zip(order, args, strict=False)) | dict(kwargs)
        are_typed = all(isinstance(v, hints.TYPES.get(name, object)) for name, v in given.items())
        if are_typed and len(given) == len(args) + len(kwargs):
            yield given


def _translation(
    title: str, kind: type, signature: inspect.Signature, given: Mapping[str, Any]
) -> str | None:
    """None unless every argument is accounted for, and the result is valid."""
    ours, advised = signature.parameters, hints.ARGUMENTS.get(title, {})
    reasons = [hints.NEEDLESS[name] for name in given if name in hints.NEEDLESS]
    renamed = {
        hints.RENAMED[name] if hints.RENAMED.get(name) in ours and name not in advised else name: v
        for name, v in given.items()
        if name not in hints.NEEDLESS
    }
    valid = {name: value for name, value in renamed.items() if name in ours}
    others = [name for name in renamed if name not in ours]
    if not all(_advice(title, [name]) for name in others) or _other_faults(signature, (), valid):
        return None
    try:
        kind(**valid)
    except InputError:
        return None
    call = f"Write `{title}({_written(signature, valid)})`"
    is_changed = bool(reasons) or valid.keys() - given.keys() or not others
    parts = *reasons, call if is_changed else "", _advice(title, others)
    return ". ".join(filter(None, dict.fromkeys(parts)))


def _written(signature: inspect.Signature, arguments: Mapping[str, Any]) -> str:
    """The required ones by position."""
    return ", ".join(
        f"{name}=" * (parameter.default is not parameter.empty) + _literal(arguments[name])
        for name, parameter in signature.parameters.items()
        if name in arguments
    )


def _literal(value: object) -> str:
    """An ellipsis for a value that is no short literal."""
    with suppress(ValueError, SyntaxError):
        if len(text := repr(value)) <= _LONGEST_VALUE:
            ast.literal_eval(text)
            return text
    return "..."
