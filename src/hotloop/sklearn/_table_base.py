"""What the two table estimators share: their parameters, `fit` and their pickles."""

import numbers
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from hotloop import _checks as checks
from hotloop._data.dataset import Part
from hotloop._files import require_known_version
from hotloop._foreign_arrays import as_numpy
from hotloop._model.arrays import Array
from hotloop._model.learner import Where
from hotloop._model.snapshot import LARGEST_SEED
from hotloop._pipeline.pipeline import Pipeline
from hotloop._pipeline.search_recipe import SearchOptions, SearchRecipe
from hotloop._tables.read.options import DATE_ORDERS, Reading
from hotloop._tables.train.settings import Overrides
from hotloop.sklearn._table_features import checked_features, places_of
from hotloop.sklearn._table_messages import flags_as_parameters
from hotloop.sklearn._table_prediction import encoded_parts
from hotloop.sklearn._table_training import samples_of

_PICKLE_VERSION = 1
_ROLES = ("categorical", "numeric", "ignore", "group", "time")


@dataclass(eq=False, repr=False, kw_only=True)
class TableEstimator(BaseEstimator):
    effort: int | None = None
    folds: int | None = None
    metric: str | None = None
    epochs: int | None = None
    categorical: Any = None
    numeric: Any = None
    ignore: Any = None
    group: str | int | None = None
    time: str | int | None = None
    decimal: str | None = None
    dates: str | None = None
    device: str = "auto"
    precision: str = "auto"
    threads: int | None = None
    random_state: Any = None
    _task: ClassVar[str]

    @abstractmethod
    def _targets(self, y: Array) -> Array:
        """Checked, as (rows, targets)."""

    def _class_weight(self, classes: Any) -> Any:
        return None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_pipeline")

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_format_version": _PICKLE_VERSION}
        state.pop("_placement", None)
        if isinstance(state.get("_pipeline"), Pipeline):
            state["_pipeline"] = state["_pipeline"].__getstate__()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = dict(state)
        require_known_version("this pickle", attributes.pop("_format_version"), _PICKLE_VERSION)
        super().__setstate__(attributes)

    @property
    def pipeline_(self) -> Pipeline:
        """The fitted `hotloop.Pipeline`. It follows later changes of `device` and `threads`."""
        check_is_fitted(self)
        pipeline, placement = self._pipeline, {"device": self.device, "threads": self.threads}
        if isinstance(pipeline, Pipeline) and placement == self._placement:
            return pipeline
        # A pickle gets a device only here, so that it opens on a machine without its own.
        state = pipeline.__getstate__() if isinstance(pipeline, Pipeline) else pipeline
        placed = Pipeline.__new__(Pipeline)
        placed.__setstate__(state | placement)
        self._keep(placed)
        return placed

    def _keep(self, pipeline: Pipeline) -> None:
        self._placement = {"device": self.device, "threads": self.threads}
        self._pipeline: Pipeline | dict[str, Any] = pipeline

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Search and train the ensemble. A fit that fails leaves the estimator as it was."""
        before = dict(vars(self))
        try:
            with flags_as_parameters():
                self._keep(pipeline := self._train(X, y, sample_weight))
        except BaseException:
            self.__dict__ = before
            raise
        self.validation_ = pipeline.validation
        return self

    def _train(self, features: Any, y: Any, sample_weight: Any) -> Pipeline:
        x = checked_features(self, features, fewest_rows=2)
        validate_data(self, x, y, skip_check_array=True)
        # Through NumPy, since scikit-learn would turn pandas' nullable labels into floats.
        targets = self._targets(as_numpy("y", y))
        check_consistent_length(x, targets)
        names = list(self.feature_names_in_) if hasattr(self, "feature_names_in_") else None
        places = {role: places_of(role, getattr(self, role), names, x.shape[1]) for role in _ROLES}
        samples = samples_of(x, names, targets, self._task, sample_weight, places, self._reading())
        epochs = None if self.epochs is None else checks.integer("epochs", self.epochs)
        recipe = SearchRecipe(
            options=SearchOptions(effort=self.effort, folds=self.folds, metric=self.metric),
            fixed=Overrides(epochs=epochs, batch_size=None, lr=None),
            class_weight=self._class_weight(samples.classes),
            schedule=None,
            where=Where(self.device, self.threads),
            precision=self.precision,
            seed=self._seed(),
        )
        return recipe.prepare(samples, None, Reading(), keeps_table=False).run(progress=False)

    def _seed(self) -> int:
        """A whole number is `hotloop.train`'s seed, and so gives its model."""
        if isinstance(self.random_state, numbers.Integral):
            return checks.integer("random_state", self.random_state, 0, LARGEST_SEED)
        return int(check_random_state(self.random_state).randint(2**32, dtype=np.uint32))

    def _reading(self) -> Reading:
        for name, choices in (("decimal", (".", ",")), ("dates", DATE_ORDERS)):
            if getattr(self, name) is not None:
                checks.choice(name, getattr(self, name), choices)
        return Reading(decimal=self.decimal, dates=self.dates)

    def _encoded(self, features: Any) -> Iterator[Part]:
        pipeline, x = self.pipeline_, checked_features(self, features, fewest_rows=1)
        validate_data(self, x, reset=False, skip_check_array=True)
        return encoded_parts(pipeline, x, self._reading())

    def _predictions(self, features: Any) -> Array:
        return np.concatenate([self.pipeline_._predict(part) for part in self._encoded(features)])
