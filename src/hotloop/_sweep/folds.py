from hotloop._sweep.splits import MOST_FOLDS

__all__ = ["MOST_FOLDS"]
