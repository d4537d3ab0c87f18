"""Scores one member after another on validation rows that stay on the device."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from hotloop._backends.interface import Backend, Feed
from hotloop._backends.memory import Buffer
from hotloop._backends.records import HISTORY_LENGTH
from hotloop._errors import InputError
from hotloop._model import steps
from hotloop._model.arrays import Array, Examples
from hotloop._model.engine import Compiled, Engine, bound
from hotloop._model.examples import Data
from hotloop._model.inference import Evaluator, compiled_evaluation, regression_scores
from hotloop._model.scores import Readout
from hotloop._sweep.spec import SweepSpec

Sources = Mapping[str, Buffer]


def named_scores(readout: Readout, totals: Any, rows: int, batch_size: int) -> dict[str, float]:
    """As `evaluate` names them. An id that one member computes wrongly marks only that member."""
    try:
        scores = readout.scores(totals, rows, batch_size)
    except InputError:
        return {"loss": math.nan}
    own = {} if scores.accuracy is None else {"accuracy": scores.accuracy}
    return own | scores.terms | scores.metrics | {"loss": scores.loss}


class Scorer:
    """Computes what `evaluate` does, but binds its programs once for many members."""

    def __init__(self, spec: SweepSpec, backend: Backend, longest: Data) -> None:
        """The programs are made now, so that a GPU's kernels compile while the members train."""
        network = spec.start.network
        self._engine = engine = Engine(network, backend, 0, {}, spec.start.learned)
        self._evaluation = compiled_evaluation(engine, longest, "validate")
        self._prediction: Compiled | None = None
        if spec.predicts:
            self._prediction = engine.compiled(
                "predict",
                self._evaluation.program.capacity,
                lambda: steps.prediction(network, network.forward[False], longest.examples.variant),
                counters="predict",
            )
        # Whether a score depends on the member's seed.
        self.draws = self._evaluation.step.draws

    def score(
        self,
        members: Sequence[Array],
        examples: Examples,
        sources: Sources,
        seed: int,
        only_loss: bool,
    ) -> list[dict[str, float]]:
        """Members are rows of parameters in the device's layout. `sources` holds the examples."""
        scores, prediction = [], None if only_loss else self._prediction
        for start in range(0, len(members), HISTORY_LENGTH):  # the device keeps so many totals
            some = members[start : start + HISTORY_LENGTH]
            scores += self._score(some, examples, sources, seed, prediction)
        return scores

    def _score(
        self,
        members: Sequence[Array],
        examples: Examples,
        sources: Sources,
        seed: int,
        prediction: Compiled | None,
    ) -> list[dict[str, float]]:
        engine, backend, rows = self._engine, self._engine.backend, examples.rows
        program, readout = self._evaluation.program, self._evaluation.step.readout
        regressions: list[dict[str, float]] = [{} for _ in members]
        with ExitStack() as stack:

            def passes(compiled: Compiled, sources: Sources) -> Evaluator:
                feed = Feed(sources, rows, compiled.program.capacity, seed)
                return Evaluator(compiled, stack.enter_context(bound(compiled.program, feed)), rows)

            evaluator = passes(self._evaluation, sources)
            if prediction:
                shape = (rows, *engine.network.output_shapes[0])
                results = engine.scratch(prediction, "result0", shape, backend.real)
                predictor = passes(prediction, {**sources, "result0": results})
            for parameters, regression in zip(members, regressions, strict=True):
                backend.upload(engine.storage.parameters, parameters)
                evaluator.queue_pass()
                if prediction:
                    predictor.queue_pass()
                    with np.errstate(all="ignore"):  # what is not finite marks the member
                        regression |= regression_scores(
                            backend.download(results), examples.arrays["y0"]
                        )
            all_totals = program.totals(range(len(members)))
        return [
            regression | named_scores(readout, totals, rows, program.capacity)
            for totals, regression in zip(all_totals, regressions, strict=True)
        ]
