"""Scores one member after another on validation rows that stay on the device."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from hotloop._backends.interface import Backend, Feed
from hotloop._backends.memory import Buffer
from hotloop._backends.records import HISTORY_LENGTH
from hotloop._model.arrays import Array, Examples
from hotloop._model.engine import Compiled, Engine, bound
from hotloop._model.inference import Evaluator, regression_scores
from hotloop._model.network import Network
from hotloop.losses._loss import ClassifierLoss

Sources = Mapping[str, Buffer]
Metrics = dict[str, float]


class Scorer:
    """Computes what `evaluate` does, but binds its programs once for many members."""

    def __init__(self, network: Network, backend: Backend, longest: Examples) -> None:
        """The programs are made now, so that a GPU's kernels compile while the members train."""
        self._engine = engine = Engine(network, backend, 0, (), None)
        variant, capacity = longest.variant, engine.inference_capacity(longest.rows)
        self._evaluation = engine.compiled("totals", capacity, lambda: network.evaluation(variant))
        self._prediction: Compiled | None = None
        if not isinstance(network.loss, ClassifierLoss):
            self._prediction = engine.compiled("r2", capacity, lambda: network.prediction(variant))

    def score(
        self, members: Sequence[Array], examples: Examples, sources: Sources, only_loss: bool
    ) -> list[Metrics]:
        """Members are rows of parameters in the device's layout. `sources` holds the examples."""
        scores = []
        for start in range(0, len(members), HISTORY_LENGTH):  # the device keeps so many totals
            some = members[start : start + HISTORY_LENGTH]
            scores += self._score(some, examples, sources, None if only_loss else self._prediction)
        return scores

    def _score(
        self,
        members: Sequence[Array],
        examples: Examples,
        sources: Sources,
        prediction: Compiled | None,
    ) -> list[Metrics]:
        engine, network, backend = self._engine, self._engine.network, self._engine.backend
        scores: list[Metrics] = [{} for _ in members]
        with ExitStack() as stack:

            def passes(compiled: Compiled, sources: Sources) -> Evaluator:
                feed = Feed(sources, examples.rows, compiled.program.capacity, engine.seed)
                return Evaluator(stack.enter_context(bound(compiled.program, feed)), examples)

            evaluator = passes(self._evaluation, sources)
            if prediction:
                shape = (examples.rows, *network.output_shape)
                results = engine.scratch(prediction, "result0", shape, backend.real)
                predictor = passes(prediction, {**sources, "result0": results})
            for parameters, metrics in zip(members, scores, strict=True):
                backend.upload(engine.storage.parameters, parameters)
                evaluator.queue_pass()
                if prediction:
                    predictor.queue_pass()
                    with np.errstate(all="ignore"):  # what is not finite marks the member
                        metrics |= regression_scores(
                            backend.download(results), examples.arrays["y0"]
                        )
            all_totals = evaluator.program.totals(range(len(members)))
        for totals, metrics in zip(all_totals, scores, strict=True):
            metrics["loss"] = loss_of(totals, network)
            if isinstance(network.loss, ClassifierLoss):
                metrics["accuracy"] = accuracy_of(totals, network, examples.rows)
        return scores
