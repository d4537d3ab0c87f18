"""`hotloop.sklearn` against scikit-learn's own MLPs."""

import inspect
import pickle
import threading

import numpy as np
import pytest
from scipy import sparse
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import blobs

import hotloop as hl
import hotloop.sklearn
from hotloop.sklearn import MLPClassifier, MLPRegressor

pytestmark = [
    pytest.mark.variants("cpu", "cuda"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]
X, LABELS = blobs(150)
X = X.astype(np.float64)
TARGETS = {
    "classes": np.array(["b", "c", "a"])[LABELS],
    "binary": LABELS == 1,
    "labels": (X[:, :3] > 1).astype(int),
    "number": X[:, 0] * X[:, 1],
    "numbers": np.sin(X[:, :2]),
    "counts": np.round(np.abs(X[:, :2])),
}
ATTRIBUTES = "loss_ best_loss_ loss_curve_ validation_scores_ best_validation_score_ t_ n_iter_"


def twins(target, device, **settings):
    """Only the shuffle is not scikit-learn's."""
    name = "MLPClassifier" if target in ("classes", "binary", "labels") else "MLPRegressor"
    settings = {"hidden_layer_sizes": (9, 7), "random_state": 3, "max_iter": 30, **settings}
    settings |= {"shuffle": False} | ({"loss": "poisson"} if target == "counts" else {})
    ours = getattr(hotloop.sklearn, name)(device=device, **settings)
    return ours, getattr(neural_network, name)(**settings)


def assert_same(ours, theirs, loss_tolerance=1e-9):
    for pair in zip(
        ours.coefs_ + ours.intercepts_, theirs.coefs_ + theirs.intercepts_, strict=True
    ):
        np.testing.assert_allclose(*pair, atol=1e-9, strict=True)
    for name in ATTRIBUTES.split():
        expected = getattr(theirs, name)
        assert getattr(ours, name) == (expected and pytest.approx(expected, loss_tolerance)), name
    fitted = [{name for name in vars(each) if name.endswith("_")} for each in (ours, theirs)]
    assert fitted[0] == fitted[1] and ours.out_activation_ == theirs.out_activation_
    if hasattr(theirs, "classes_"):
        np.testing.assert_array_equal(ours.predict(X), theirs.predict(X), strict=True)
        np.testing.assert_allclose(
            ours.predict_log_proba(X), theirs.predict_log_proba(X), atol=1e-8
        )
    else:
        np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-8, strict=True)


@pytest.mark.unguarded
@parametrize_with_checks([MLPClassifier(device="cpu"), MLPRegressor(device="cpu")])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
def test_the_signatures_are_scikit_learns(name):
    ours, theirs = (getattr(module, name) for module in (hotloop.sklearn, neural_network))
    added = {"device", "precision", "dropout", "class_weight"}
    for method in ("__init__", "fit", "partial_fit", "predict"):
        actual, expected = (
            [
                (p.name, p.kind, p.default)
                for p in inspect.signature(getattr(each, method)).parameters.values()
            ]
            for each in (ours, theirs)
        )
        assert [each for each in actual if each[0] not in added] == expected


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("classes", {"alpha": 2.0, "activation": "tanh", "epsilon": 1e-3}),
        ("classes", {"solver": "sgd", "learning_rate": "invscaling", "learning_rate_init": 0.5}),
        ("binary", {"early_stopping": True, "n_iter_no_change": 3, "learning_rate_init": 0.03}),
        ("labels", {"solver": "sgd", "nesterovs_momentum": False, "activation": "logistic"}),
        ("number", {"solver": "sgd", "learning_rate": "adaptive", "tol": 9, "n_iter_no_change": 1}),
        ("numbers", {"early_stopping": True, "activation": "identity", "beta_1": 0.5}),
        ("counts", {"solver": "sgd", "alpha": 0.5, "hidden_layer_sizes": 4}),
        ("number", {"hidden_layer_sizes": (), "tol": 0.1, "beta_2": 0.9}),
    ],
)
def test_the_same_settings_give_scikit_learns_numbers(device, target, settings):
    y, weights = TARGETS[target], np.linspace(0, 3, len(X))
    assert_same(*(each.fit(X, y, weights) for each in twins(target, device, **settings)))
    # With several batches, the penalty in the loss is interpolated.
    in_batches = twins(target, device, batch_size=64, **settings)
    assert_same(*(each.fit(X, y) for each in in_batches), loss_tolerance=2e-3)


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_partial_fit_and_warm_start_go_on_through_a_pickle(device, solver):
    pair, y = (
        twins("classes", device, solver=solver, learning_rate="invscaling"),
        TARGETS["classes"],
    )
    for rows in (y != "a", slice(7), slice(None)):
        pair = [each.partial_fit(X[rows], y[rows], classes=["a", "b", "c"]) for each in pair]
        pair = pickle.loads(pickle.dumps(pair))
        assert_same(*pair)
    for each in pair:
        each.coefs_[0] *= 0.5
    assert_same(*pair)
    assert_same(*(each.set_params(warm_start=True).fit(X, y) for each in pair))
    stored = pickle.dumps(pair[0])
    assert stored.count(b"hotloop") == 1 and b"hotloop.sklearn._" not in stored


def test_a_loop_of_warm_starts_goes_on_without_a_better_score(device):
    pair = twins("classes", device, warm_start=True, early_stopping=True, max_iter=1)
    for _ in range(8):
        assert_same(*(each.fit(X, TARGETS["classes"]) for each in pair))
    assert len(set(pair[0].validation_scores_)) < 8 == len(set(pair[0].loss_curve_))


def test_a_shared_generator_and_the_name_of_the_loss():
    pair = twins("classes", "cpu")
    for each in pair:
        each.set_params(random_state=np.random.RandomState(0)).fit(X, LABELS).fit(X, LABELS)
    assert_same(*pair)
    assert pair[0].loss == pair[1].loss


def test_a_fit_that_fails_changes_nothing():
    estimator, y = MLPRegressor(solver="sgd", max_iter=50, device="cpu"), TARGETS["number"]
    with pytest.raises(hl.InputError, match="non-finite"):
        estimator.fit(X * 1e9, y)
    with pytest.raises(NotFittedError):
        estimator.predict(X)
    before = pickle.dumps(estimator.fit(X, y).set_params(warm_start=True))
    with pytest.raises(hl.InputError, match="non-finite"):
        estimator.fit(X * 1e9, y)
    assert pickle.dumps(estimator) == before


def test_float32_and_sparse_features(device):
    settings = {"random_state": 0, "max_iter": 5, "batch_size": 32, "device": device}
    dense, thin = (
        MLPClassifier(**settings).fit(form(X.astype(np.float32)), LABELS)
        for form in (np.asarray, sparse.csc_array)
    )
    assert dense.coefs_[0].dtype == dense.predict_proba(X).dtype == np.float32
    np.testing.assert_array_equal(dense.predict_proba(X), thin.predict_proba(sparse.csr_matrix(X)))
    rounded = MLPClassifier(precision="bfloat16", **settings).fit(X, LABELS)
    np.testing.assert_allclose(rounded.predict_proba(X), dense.predict_proba(X), atol=0.03)


def test_class_weight_is_a_weight_for_each_row_and_dropout_only_trains():
    y, settings = TARGETS["classes"], {"random_state": 0, "max_iter": 9, "device": "cpu"}

    def fitted(sample_weight=None, **more):
        return MLPClassifier(**settings, **more).fit(X, y, sample_weight)

    balanced = 50 / np.bincount(LABELS)[LABELS]
    for class_weight, by_row in (({"c": 5}, 1 + 4 * (y == "c")), ("balanced", balanced)):
        actual = fitted(2, class_weight=class_weight).predict_proba(X)
        np.testing.assert_allclose(actual, fitted(2 * by_row).predict_proba(X))
    dropping, plain = fitted(dropout=0.5), fitted()
    assert dropping.loss_curve_[0] > plain.loss_curve_[0]
    plain.coefs_, plain.intercepts_ = dropping.coefs_, dropping.intercepts_
    np.testing.assert_array_equal(dropping.predict_proba(X), plain.predict_proba(X))


def test_a_grid_search_in_several_processes():
    pipeline = make_pipeline(StandardScaler(), MLPClassifier(random_state=0, device="cpu"))
    grid = {"mlpclassifier__learning_rate_init": [1e-6, 1e-2], "mlpclassifier__dropout": [0, 0.1]}
    alone, shared = (GridSearchCV(pipeline, grid, cv=2, n_jobs=n).fit(X, LABELS) for n in (1, 2))
    assert shared.best_params_["mlpclassifier__learning_rate_init"] == 1e-2
    assert shared.score(X, LABELS) > 0.9
    np.testing.assert_array_equal(
        *(each.cv_results_["mean_test_score"] for each in (alone, shared))
    )


def test_messages(capsys):
    with pytest.warns(ConvergenceWarning):
        fitted = MLPClassifier(max_iter=2, verbose=True, device="cpu").fit(X, LABELS)
    assert f"Iteration 2, loss = {fitted.loss_:.8f}\n" in capsys.readouterr().out
    for settings, message in (
        ({"solver": "lbfgs"}, "no solver"),
        ({"activation": "Relu"}, "Did you mean 'relu'"),
        ({"hidden_layer_sizes": (3, 0)}, "hidden_layer_sizes"),
        ({"batch_size": "big"}, "batch_size"),
        ({"dropout": 1}, "dropout"),
        ({"loss": "poisson"}, "at least 0"),
        ({"solver": "sgd", "learning_rate_init": 1e9}, "non-finite"),
    ):
        with pytest.raises(hl.InputError, match=message):
            MLPRegressor(device="cpu", **settings).fit(X, TARGETS["number"])
    for class_weight in ({0: -1}, {0: np.nan}, dict.fromkeys(range(3), 0)):
        with pytest.raises(hl.InputError, match="class_weight must be"):
            MLPClassifier(class_weight=class_weight, device="cpu").fit(X, LABELS)
    with pytest.raises(hl.InputError, match=r"y has the classes \[1, 2, 3\]"):
        fitted.partial_fit(X, LABELS + 1)
    with pytest.raises(hl.InputError, match="cannot go on as"):
        fitted.set_params(warm_start=True, hidden_layer_sizes=3).fit(X, LABELS)


@pytest.mark.parametrize("kind", ["binary", "classes", "number"])
def test_early_stopping_scores_no_copy_of_a_training_row(kind):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(300, 30)), rng.integers(0, 2 if kind == "binary" else 3, 300)
    estimator = (MLPRegressor if kind == "number" else MLPClassifier)(
        early_stopping=True, validation_fraction=0.3, learning_rate_init=0.01, random_state=0
    )
    estimator.set_params(device="cpu").fit(np.tile(x, (4, 1)), np.tile(y, 4))
    assert estimator.best_validation_score_ < 0.7


def test_early_stopping_with_too_few_distinct_rows():
    estimator = MLPRegressor(early_stopping=True, random_state=0, device="cpu")
    with pytest.raises(hl.InputError, match="not counting copies; raise validation_fraction"):
        estimator.fit(np.tile(X[:8], (3, 1)), np.tile(X[:8, 0], 3))


def test_a_predict_in_another_thread_does_not_undo_a_fit(monkeypatch):
    def predict_meanwhile(descent, message):
        threads.append(threading.Thread(target=served.predict, args=[X]))
        threads[-1].start()
        threads[-1].join(0.05)

    options = {"max_iter": 3, "warm_start": True, "random_state": 0, "device": "reference"}
    served, alone = (MLPRegressor(**options).fit(X, LABELS) for _ in range(2))
    alone.fit(X, LABELS)
    threads = []
    monkeypatch.setattr("hotloop.sklearn._descent.Descent._say", predict_meanwhile)
    served.fit(X, LABELS)
    for thread in threads:
        thread.join(60)
    np.testing.assert_array_equal(served.predict(X), alone.predict(X))
