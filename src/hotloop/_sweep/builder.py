"""The user's function that builds a model from a setting, and which of the grid's keys it gets."""

import copy
import inspect
import itertools
import json
import reprlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from inspect import Parameter
from typing import Any

import numpy as np

from hotloop import nn
from hotloop._errors import InputError
from hotloop._model.model import Model
from hotloop._sweep.members import GRID_KEYS, checked_grid, listed_values, require_grid
from hotloop._sweep.ranking import RESULT_KEYS, require_free_keys

# For each key that the function gets, the index of its value. Values need not be hashable.
Choice = Mapping[str, int]

_POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_BY_KEYWORD = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
_VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


class Builder:
    def __init__(self, function: Any, grid: Any) -> None:
        parameters = _parameters(function)
        self._function, self.grid = function, _checked_grid(grid)
        named = [each.name for each in parameters if each.kind in _BY_KEYWORD]
        self._passed = [key for key in self.grid if key in named or key not in GRID_KEYS]
        self._dict_parameter = _dict_parameter(parameters, self.grid)
        if self._dict_parameter is None:
            _require_keywords(parameters, self._passed)

    def choices(self) -> Iterator[Choice]:
        """One for each model."""
        for indices in itertools.product(*(range(len(self.grid[key])) for key in self._passed)):
            yield dict(zip(self._passed, indices, strict=True))

    def arguments(self, choice: Choice) -> dict[str, Any]:
        return {key: self.grid[key][index] for key, index in choice.items()}

    def member_grid(self, choice: Choice) -> dict[str, list[Any]]:
        """What the members of that model differ in."""
        return {
            key: [values[choice[key]]] if key in choice else values
            for key, values in self.grid.items()
            if key in GRID_KEYS
        }

    def build(self, choice: Choice) -> Model:
        # A function that appends to its list of widths must not change the grid.
        arguments = {
            key: copy.copy(value) if isinstance(value, list | dict) else value
            for key, value in self.arguments(choice).items()
        }
        try:
            takes_dict = self._dict_parameter is not None
            model = self._function(arguments) if takes_dict else self._function(**arguments)
        except Exception as error:
            if self._dict_parameter is not None:
                error.add_note(
                    f"The function's parameter {self._dict_parameter!r} is no key of grid, so it "
                    "got the setting as a dict, without lr, weight_decay and seed."
                )
            raise
        if not isinstance(model, Model):
            returned = "nothing" if model is None else f"a {type(model).__name__}"
            raise InputError(f"the function returns {returned}, and not a Model")
        return model

    def title(self, choice: Choice) -> str:
        values = (f"{key}={_shown(value)}" for key, value in self.arguments(choice).items())
        return f"the model for {', '.join(values)}" if choice else "the function's model"

    @contextmanager
    def blaming(self, choice: Choice) -> Iterator[None]:
        """An error inside says which model it is about."""
        try:
            yield
        except InputError as error:
            error.args = (f"{self.title(choice)}: {error}",)
            raise
        except Exception as error:
            error.add_note(f"It arose in {self.title(choice)}.")
            raise

    def described_grid(self) -> dict[str, Any]:
        """JSON's values, the same in any process. Other objects show in the models they make."""
        return {key: _plain(values, lambda _: None) for key, values in self.grid.items()}


def _parameters(function: Any) -> list[Parameter]:
    is_network = isinstance(function, nn.Module) or hasattr(function, "state_dict")
    if is_network or not callable(function):
        raise InputError(
            f"sweep takes a Model, or a function that builds one, not {type(function).__name__}"
        )
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        raise InputError(
            f"the parameters of {_shown(function)} cannot be read; call it from a function of yours"
        ) from None


def _required(parameters: list[Parameter]) -> list[Parameter]:
    return [
        each for each in parameters if each.default is each.empty and each.kind not in _VARIADIC
    ]


def _dict_parameter(parameters: list[Parameter], grid: Mapping[str, Any]) -> str | None:
    """The name of the one that takes the whole setting, if the function is of that kind."""
    required = _required(parameters)
    if len(required) != 1 or any(each.name in grid for each in parameters):
        return None
    return required[0].name if required[0].kind in _POSITIONAL else None


def _require_keywords(parameters: list[Parameter], passed: list[str]) -> None:
    named = [each.name for each in parameters if each.kind in _BY_KEYWORD]
    for each in _required(parameters):
        if each.name not in named:
            raise InputError(
                f"the function must take {each.name} as a keyword, and not by position"
            )
    takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in parameters)
    if not takes_any and (unknown := [key for key in passed if key not in named]):
        raise InputError(
            f"grid has the key {unknown[0]!r}, which the function does not take; "
            f"it takes {', '.join(named) or 'no keywords'}"
        )
    if missing := [each.name for each in _required(parameters) if each.name not in passed]:
        raise InputError(f"the function needs {missing[0]}; add it to grid, or give it a default")


def _checked_grid(grid: Any) -> dict[str, list[Any]]:
    checked: dict[str, list[Any]] = {}
    for key, values in require_grid(grid).items():
        if not isinstance(key, str):
            raise InputError(f"a key of grid must be a text, not {key!r}")
        checked |= checked_grid({key: values}) if key in GRID_KEYS else {key: _values(key, values)}
    require_free_keys(checked, RESULT_KEYS)
    return checked


def _values(key: str, given: Any) -> list[Any]:
    is_one = isinstance(given, Mapping | nn.Module)  # though they can be iterated over
    values = listed_values(key, [given] if is_one else given)
    texts = [json.dumps(_plain(value, lambda other: {"id": id(other)})) for value in values]
    ((commonest, count),) = Counter(texts).most_common(1)
    if count > 1:
        raise InputError(
            f"{key} has the value {_shown(values[texts.index(commonest)])} more than once"
        )
    return values


def _plain(value: Any, describe_other: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(each, describe_other) for each in value]
    if isinstance(value, np.integer | np.bool_ | np.float16 | np.float32):
        return value.item()
    return value if isinstance(value, str | int | float | None) else describe_other(value)


def _shown(value: Any) -> str:
    return getattr(value, "__name__", None) or reprlib.repr(value)
