"""Optimizers, and schedules for their learning rate."""

from hotloop.optim._groups import Groups
from hotloop.optim._lbfgs import LBFGS
from hotloop.optim._muon import Muon
from hotloop.optim._optimizers import SGD, Adam, AdamW, Optimizer
from hotloop.optim._schedules import Cosine, Linear, Plateau, Schedule

__all__ = [
    "LBFGS",
    "SGD",
    "Adam",
    "AdamW",
    "Cosine",
    "Groups",
    "Linear",
    "Muon",
    "Optimizer",
    "Plateau",
    "Schedule",
]
