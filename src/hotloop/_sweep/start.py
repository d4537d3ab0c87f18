"""What a sweep's members start from: a model's state, taken off its device."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from hotloop import nn
from hotloop._backends.memory import frees_on_failure
from hotloop._errors import InputError
from hotloop._graph.values import Role
from hotloop._model.examples import Data
from hotloop._model.inference import is_regression
from hotloop._model.learner import Learner, Where
from hotloop._model.network import Network
from hotloop._model.snapshot import Snapshot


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
    if has_seeds and pretrained:
        raise InputError("a seed in grid would replace the pretrained weights; leave one out")
    weights, members = learner.network.weights, learner.network.tree.members
    of_norms = {n for n in weights if isinstance(members.get(n.rpartition(".")[0]), nn.BatchNorm)}
    untrained = {name for name, spec in weights.items() if spec.role is Role.RUNNING} - of_norms
    if has_seeds and _have_changed(learner, learner.frozen | untrained):
        raise InputError(
            "a seed in grid would replace the frozen weights, which were trained or set; "
            "leave it out, or unfreeze them"
        )
    # A bias or a BatchNorm that was set holds no rows.
    may_hold_rows = {n for n, spec in weights.items() if spec.role is not Role.BIAS} - of_norms
    starts_as_it_is = has_folds and not pretrained and not has_seeds
    if starts_as_it_is and _have_changed(learner, may_hold_rows):
        raise InputError(
            "the model's weights were trained or set, so they may have seen the rows that score "
            'each fold; add "seed": [0] to grid to start from new weights, '
            "or pass pretrained=True if they have seen none of x"
        )


def _have_changed(learner: Learner, names: Collection[str]) -> bool:
    """By their values, which may come from another model."""
    if not names:
        return False
    network, weights = learner.network, learner.engine.state.weights()
    if any(network.weights[name].initial is None for name in names):  # a file lacks its init
        return True
    return any(
        not np.array_equal(weights[name], initial.astype(weights[name].dtype))
        for name, initial in network.initial_weights(learner.engine.seed, names).items()
    )
