"""The CV estimators extend their grid to the alphas that correlated columns need."""

from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn import datasets
from sklearn.base import clone

import fastsgd as fs
from fastsgd.estimators import _problems

rng = np.random.default_rng(0)
ROW_COUNT = 400
START = 1.7e9 + 3e7 * rng.random(ROW_COUNT)
DURATION = rng.exponential(1.0, ROW_COUNT)
TIMES = np.c_[START, START + 600 * DURATION]
INDEPENDENT = rng.normal(size=(ROW_COUNT, 30))
Y = DURATION + 0.1 * rng.normal(size=ROW_COUNT)
LABELS = rng.random(ROW_COUNT) < expit(3 * DURATION - 3)
COUNTS = rng.poisson(np.exp(DURATION / 2))

PENALTIES = pytest.mark.parametrize("penalty", ["l2", "l1", "elasticnet"])


def assert_geometric(alphas):
    ratios = alphas[1:] / alphas[:-1]
    assert ratios[0] > 1
    assert_allclose(ratios, ratios[0])


@pytest.fixture
def solved_penalties(monkeypatch):
    """List the (l2, l1) of every certified fit."""
    penalties, solve_path = [], _problems.path

    def record_path(*args, l2, l1, **options):
        penalties.extend(zip(l2, l1, strict=True))
        return solve_path(*args, l2=l2, l1=l1, **options)

    monkeypatch.setattr(_problems, "path", record_path)
    return penalties


@PENALTIES
@pytest.mark.parametrize(
    "name, loss, y",
    [
        ("SGDRegressor", "squared_error", Y),
        ("SGDRegressor", "squared_error", np.c_[Y, -Y]),
        ("SGDRegressor", "absolute_error", Y),
        ("SGDRegressor", "poisson", COUNTS),
        ("SGDClassifier", "log_loss", LABELS),
        ("SGDClassifier", "hinge", LABELS),
        ("SGDClassifier", "softmax", np.digitize(Y, [0.5, 1.2])),
        ("SGDClassifier", "log_loss", DURATION > 0.7),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_grid_reaches_difference_of_correlated_columns(name, loss, y, penalty):
    duration = DURATION[:, None]
    expected = getattr(fs, name)(loss).fit(duration, y).score(duration, y)
    model = getattr(fs, name + "CV")(loss, penalty=penalty).fit(TIMES, y)
    assert model.score(TIMES, y) > expected - 0.02
    assert model.cv_scores_.shape == (len(model.alphas_), 5)
    assert_geometric(model.alphas_)


@PENALTIES
@pytest.mark.parametrize("relative_scale", [1e-6, 1e-11])
def test_grid_crosses_plateau_after_interior_optimum(relative_scale, penalty):
    X = np.c_[INDEPENDENT, INDEPENDENT[:, 0] + relative_scale * DURATION]
    y = Y + INDEPENDENT[:, 1]
    model = fs.SGDRegressorCV(penalty=penalty, cv=2)
    assert model.fit(X, y).score(X, y) > 0.99


def test_inconclusive_unpenalized_fit_warns(monkeypatch):
    solve_path = _problems.path

    def stall_without_penalty(*args, l2, max_passes, **options):
        results = solve_path(*args, l2=l2, max_passes=max_passes, **options)
        if not l2[-1]:  # It stays at the solution of the weakest penalty.
            start = results[0]
            results[-1] = replace(
                start, steps=max_passes, gap=start.objective, converged=False
            )
        return results

    monkeypatch.setattr(_problems, "path", stall_without_penalty)
    with pytest.warns(fs.ConvergenceWarning, match="may score better") as record:
        fs.SGDRegressorCV().fit(TIMES, Y)
    assert [warning.filename for warning in record] == [__file__]


@PENALTIES
def test_grid_crosses_plateau_on_wide_data(penalty):
    rng = np.random.default_rng(1)
    factors = rng.normal(size=(80, 2))
    X = factors[:, :1] + 1e-5 * factors[:, 1:] * rng.normal(size=60)
    y = factors[:, 1] + 0.1 * rng.normal(size=80)
    model = fs.SGDRegressorCV(penalty=penalty, cv=3).fit(X[:40], y[:40])
    assert model.score(X[40:], y[40:]) > 0.95


@pytest.mark.parametrize("scoring", ["accuracy", "roc_auc", "neg_log_loss"])
def test_grid_extends_with_scorer(scoring):
    model = fs.SGDClassifierCV("log_loss", scoring=scoring).fit(TIMES, LABELS)
    assert np.corrcoef(model.decision_function(TIMES), DURATION)[0, 1] > 0.98


@PENALTIES
@pytest.mark.parametrize("count", [1, 2, 10])
def test_extended_grid_keeps_count(count, penalty):
    model = fs.SGDRegressorCV(alphas=count, penalty=penalty).fit(TIMES, Y)
    assert model.alphas_.shape == (count,)
    assert model.cv_scores_.shape == (count, 5)
    assert model.score(TIMES, Y) > 0.98
    if count > 1:
        assert_geometric(model.alphas_)


def test_explicit_alphas_are_not_extended():
    model = fs.SGDRegressorCV(alphas=[1e9, 1e8]).fit(TIMES, Y)
    assert_array_equal(model.alphas_, [1e9, 1e8])


@PENALTIES
@pytest.mark.parametrize("x_unit, y_unit", [(1e9, 1), (1e-12, 1e6)])
def test_extended_grid_is_independent_of_units(x_unit, y_unit, penalty):
    expected = fs.SGDRegressorCV(penalty=penalty).fit(TIMES, Y)
    actual = clone(expected).fit(x_unit * TIMES, y_unit * Y)
    assert len(actual.alphas_) == len(expected.alphas_)
    assert_allclose(
        actual.predict(x_unit * TIMES) / y_unit, expected.predict(TIMES), atol=1e-4
    )


@PENALTIES
@pytest.mark.parametrize(
    "convert", [sparse.csr_array, lambda X: da.from_array(X, chunks=(250, 2))]
)
def test_extended_grid_is_independent_of_storage(convert, penalty):
    expected = fs.SGDRegressorCV(penalty=penalty, cv=2).fit(TIMES, Y)
    actual = clone(expected).fit(convert(TIMES), Y)
    assert_allclose(actual.alphas_, expected.alphas_, rtol=1e-6)
    assert_allclose(actual.predict(TIMES), expected.predict(TIMES), atol=1e-3)


@PENALTIES
@pytest.mark.parametrize(
    "model, X, y",
    [
        (fs.SGDRegressorCV(), *datasets.load_diabetes(return_X_y=True)),
        (fs.SGDRegressorCV(), np.eye(8)[np.arange(ROW_COUNT) % 8], Y),
        (fs.SGDClassifierCV("softmax"), *datasets.load_iris(return_X_y=True)),
        (fs.SGDClassifierCV("log_loss"), INDEPENDENT[:25], INDEPENDENT[:25, 0] > 0),
    ],
    ids=["diabetes", "one_hot", "iris", "wide"],
)
def test_adequate_grid_costs_at_most_one_extra_fit(
    model, X, y, penalty, solved_penalties
):
    model = clone(model).set_params(alphas=10, penalty=penalty).fit(X, y)
    unpenalized_count = solved_penalties.count((0, 0))
    assert unpenalized_count <= 1
    assert len(solved_penalties) - unpenalized_count == 5 * 10 + 1


@pytest.mark.parametrize("signal, is_extended", [(0.0, False), (1.0, True)])
def test_wide_l1_grid_extends_only_while_scores_improve(signal, is_extended):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(60, 1100))
    y = signal * X[:, 0] + 1e-3 * rng.normal(size=60)
    model = fs.SGDRegressorCV(penalty="l1", cv=3, max_iter=20_000).fit(X, y)
    assert (model.alphas_[0] < 0.01 * y.std() / np.sqrt(60)) == is_extended
    assert model.alpha_ > model.alphas_[0]
