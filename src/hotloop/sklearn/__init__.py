"""scikit-learn's MLPs on hotloop's kernels, and `hotloop.train`'s ensemble for tables."""

from hotloop import _extras

_extras.require_extra("sklearn")

from hotloop.sklearn._estimators import MLPClassifier, MLPRegressor  # noqa: E402
from hotloop.sklearn._table_estimators import TableClassifier, TableRegressor  # noqa: E402

__all__ = ["MLPClassifier", "MLPRegressor", "TableClassifier", "TableRegressor"]

# Pickles name a class's module, and must outlast any move of the private ones.
MLPClassifier.__module__ = MLPRegressor.__module__ = __name__
TableClassifier.__module__ = TableRegressor.__module__ = __name__
