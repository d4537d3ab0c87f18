"""A loss or a metric: a function of (output, y), traced for each shape of targets that it meets."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from hotloop import losses
from hotloop._errors import InputError
from hotloop._graph.traced.nodes import Function, ShapeError, packed
from hotloop._graph.traced.stored import checked_name
from hotloop.nn._description import name_of
from hotloop.nn._scope import Scope

RowShape = tuple[int, ...]
# The targets' shapes, and whether they come as a tuple.
Targets = tuple[tuple[RowShape, ...], bool]

LOSSES: dict[str, Any] = {
    kind._name: kind for name in losses.__all__ if hasattr(kind := getattr(losses, name), "_name")
}
_MOST_METRICS = 30
_MOST_MIXED = 3  # outputs, of which each is tried with either kind of targets


def squeezed(shape: Sequence[int]) -> RowShape:
    return tuple(size for size in shape if size != 1)


class Comparison:
    """The metric of that name, or else the loss.

    `function` is None once it is loaded from a file, which leaves only its `traces`.
    """

    def __init__(
        self, function: Callable[..., Any] | None, metric: str | None = None, name: str = ""
    ) -> None:
        self.function, self.metric, self.name = function, metric, name or name_of(function)
        self.title = "the loss" if metric is None else f"the metric {metric}"
        self.traces: dict[Targets, Function] = {}  # by shapes without their axes of size 1
        self.last_targets: Targets | None = None
        is_built_in = metric is None and type(function).__module__.startswith("hotloop.")
        self.built_in = function if is_built_in and isinstance(function, losses.Loss) else None

    def __repr__(self) -> str:
        return f"<traced {self.name}>"

    def usual_targets(self, forward: Function) -> Targets:
        if self.built_in:
            shapes = tuple(self.built_in._target_shape(node.sizes) for node in forward.outputs)
            return shapes, forward.packing is not None
        return self.last_targets or next(iter(self.traces), _like_outputs(forward))

    def trace_likely_targets(self, forward: Function, scope: Callable[[bool], Scope]) -> None:
        """Like the outputs, or one value a row. A wrong shape shows only when `y` is known."""
        if self.built_in or not self.function:
            return
        shapes, is_several = _like_outputs(forward)
        mixed = product(*((shape, ()) for shape in shapes)) if len(shapes) <= _MOST_MIXED else ()
        for targets in dict.fromkeys((shapes, *mixed, ((),) * len(shapes))):
            with suppress(ShapeError):
                self.traced(forward, targets, is_several, scope)

    def traced(
        self,
        forward: Function,
        shapes: Sequence[RowShape],
        is_several: bool,
        scope: Callable[[bool], Scope],
    ) -> Function:
        """Of the outputs and then the targets, whose axes of size 1 are as it needs them."""
        key = tuple(map(squeezed, shapes)), is_several
        if key in self.traces:
            return self.traces[key]
        if self.function is None:
            known = " or ".join(", ".join(map(str, shapes)) for shapes, _ in self.traces)
            raise InputError(
                f"a file holds no code, so {self.title} takes only the targets that it was traced "
                f"with, whose rows have shape {known or 'none'}; "
                f"these have {', '.join(map(str, shapes))}"
            )
        outputs = {squeezed(node.sizes): node.sizes for node in reversed(forward.outputs)}
        spellings = [
            tuple(outputs.get(shape, given) for shape, given in zip(key[0], shapes, strict=True)),
            tuple(shapes),
            key[0],
            tuple(shape or (1,) for shape in key[0]),
        ]
        errors = []
        for spelling in dict.fromkeys(spellings[1:] if self.built_in else spellings):
            try:
                self.traces[key] = self._trace(forward, spelling, is_several, scope(False))
                return self.traces[key]
            except ShapeError as error:
                errors.append(error)
        raise errors[0]

    def _trace(
        self, forward: Function, targets: Sequence[RowShape], is_several: bool, scope: Scope
    ) -> Function:
        count, known = len(forward.outputs), set(scope.weights)

        def compared(*tensors: Any) -> Any:
            outputs, y = tensors[:count], tensors[count:]
            if self.built_in:
                return [self.built_in._term(*pair) for pair in zip(outputs, y, strict=True)]
            assert self.function
            return self.function(packed(outputs, forward.packing), y if is_several else y[0])

        shapes = [*(node.shape for node in forward.outputs), *((None, *each) for each in targets)]
        function = scope.trace_for_training(self.title, compared, shapes)
        if scope.weights.keys() != known:
            raise InputError(f"{self.title} calls a layer that the network does not; use minimize")
        if self.metric is not None and function.packing is not None:
            raise InputError(f"{self.title} must return one tensor")
        return Function(function.inputs, function.outputs, function.packing)


def _like_outputs(forward: Function) -> Targets:
    return tuple(node.sizes for node in forward.outputs), forward.packing is not None


def checked_metrics(metrics: Any) -> dict[str, Comparison]:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
        raise InputError(
            f"metrics must be a dict of functions of (output, y) by name, not {metrics!r}"
        )
    if len(metrics) > _MOST_METRICS:
        raise InputError(f"a model has at most {_MOST_METRICS} metrics, not {len(metrics):,}")
    return {checked_score_name(name): Comparison(each, name) for name, each in metrics.items()}


def checked_score_name(name: Any) -> str:
    if checked_name(name) == "loss" or name.startswith("val_"):
        raise InputError(
            f"{name!r} would be taken for one of hotloop's own scores; choose another name"
        )
    return str(name)
