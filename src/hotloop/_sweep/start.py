"""What a sweep's members start from: a model's state, taken off its device."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from hotloop._backends.memory import frees_on_failure
from hotloop._errors import InputError
from hotloop._graph.values import Role
from hotloop._model.batch_norms import batch_norm_weights, tracked_statistics
from hotloop._model.examples import Data
from hotloop._model.inference import is_regression
from hotloop._model.learner import Learner, Where
from hotloop._model.network import Network
from hotloop._model.snapshot import Snapshot
from hotloop._model.state import Arrays


class Start(NamedTuple):
    state: Snapshot
    where: Where  # as the model was asked for
    predicts: bool  # whether it is a regression
    nbytes: int  # of one trained member


@frees_on_failure
def start_of(learner: Learner, network: Network, data: Data) -> Start:
    """`network` is the model's, with any weights that only the objective uses."""
    if network is not learner.network:  # the model itself must not get those weights
        learner = Learner(learner.snapshot(), learner.where)
        learner.rebuild(network)
    engine = learner.engine
    return Start(
        learner.snapshot(), learner.where, is_regression(engine, data), engine.state.nbytes
    )


def check_start(learner: Learner, has_seeds: bool, has_folds: bool, pretrained: bool) -> None:
    """No fold may start from weights that saw its rows, and no seed replace pretrained ones."""
    is_at_risk = has_seeds if pretrained else has_folds
    if not is_at_risk:
        return
    state = learner.snapshot()
    weights = state.network.weights
    # A bias or a BatchNorm that was set holds no rows.
    may_hold_rows = {name for name, spec in weights.items() if spec.role is not Role.BIAS}
    may_hold_rows -= batch_norm_weights(state.network)
    if not has_seeds:
        if _changed_weights(state, may_hold_rows):
            raise InputError(
                "the model's weights were trained or set, so they may have seen the rows that "
                'score each fold; add "seed": [0] to grid to start from new weights, '
                "or pass pretrained=True if they have seen none of x"
            )
        return
    kept = kept_across_seeds(state).keys()
    if pretrained and (not kept or _changed_weights(state, may_hold_rows - kept)):
        raise InputError(
            "a seed in grid would replace the pretrained weights; leave one out, or freeze them. "
            "If those that are not frozen are to start anew, call model.reset() first"
        )
    if not pretrained and (suspects := may_hold_rows & kept):
        raise InputError(
            f"{min(suspects)} is frozen and was trained or set, so it may have seen the rows that "
            "score each fold; pass pretrained=True if it has seen none of x, "
            "or score on validation=(x, y) instead"
        )


def kept_across_seeds(state: Snapshot) -> Arrays:
    """The weights that a seed does not draw anew: those that never train, and were given values."""
    network, frozen = state.network, state.frozen
    buffers = {name for name, spec in network.weights.items() if spec.role is Role.RUNNING}
    return _changed_weights(state, frozen | (buffers - tracked_statistics(network, frozen)))


def _changed_weights(state: Snapshot, names: Collection[str]) -> Arrays:
    """Those that differ from their initial values, or whose init was lost in a file."""
    assert state.learned is not None
    network = state.network
    with_init = [name for name in names if network.weights[name].initial is not None]
    initial = network.initial_weights(state.seed, with_init)
    return {
        name: values
        for name, values in state.learned.weights.items()
        if name in names
        and not (name in initial and np.array_equal(values, initial[name].astype(values.dtype)))
    }
