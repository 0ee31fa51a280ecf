"""The alpha grid, default score and metadata routing of the CV estimators."""

from unittest.mock import Mock

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from pytest import approx
from scipy import sparse
from scipy.special import expit
from sklearn import linear_model, metrics, model_selection
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastsgd as fs
from fastsgd.estimators import _problems
from fastsgd.estimators._candidates import select_best_index
from fastsgd.estimators._metrics import compute_log_likelihoods
from fastsgd.estimators._targets import Rows, Targets
from fastsgd.losses import LOSSES
from support.estimator_data import (
    BINARY,
    COUNTS,
    GROUPS,
    LABELS,
    SIGNAL,
    WEIGHTS,
    X,
    Y,
    make_dask_array,
)

parametrize_penalty = pytest.mark.parametrize("penalty", ["l2", "l1", "elasticnet"])


@parametrize_penalty
@pytest.mark.parametrize("x_unit, y_unit", [(1e-7, 1), (1, 5e4), (1e6, 1e-5)])
@pytest.mark.parametrize(
    "loss",
    [
        "squared_error",
        "huber",
        "epsilon_insensitive",
        "squared_epsilon_insensitive",
        "absolute_error",
        "quantile",
        "poisson",
    ],
)
def test_regressor_cv_is_independent_of_units(loss, x_unit, y_unit, penalty):
    y = COUNTS if loss == "poisson" else Y
    model = fs.SGDRegressorCV(loss, penalty=penalty, cv=3, tol=1e-8)
    expected = clone(model).fit(X, y)
    actual = model.set_params(epsilon=0.1 * y_unit).fit(x_unit * X, y_unit * y)
    assert_allclose(
        actual.predict(x_unit * X) / y_unit, expected.predict(X), rtol=1e-3, atol=1e-3
    )
    assert actual.alphas_[0] < actual.alpha_ < actual.alphas_[-1]


@parametrize_penalty
@pytest.mark.parametrize("unit", [1e-7, 1e6])
@pytest.mark.parametrize(
    "loss, y",
    [
        ("hinge", BINARY),
        ("log_loss", BINARY),
        ("log_loss", LABELS),
        ("softmax", LABELS),
        ("modified_huber", BINARY),
        ("squared_hinge", LABELS),
        ("squared_error", BINARY),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{value.max() + 1}",
)
def test_classifier_cv_is_independent_of_units(loss, y, unit, penalty):
    model = fs.SGDClassifierCV(loss, penalty=penalty, cv=3, tol=1e-8)
    expected, actual = clone(model).fit(X, y), model.fit(unit * X, y)
    assert_allclose(
        actual.decision_function(unit * X), expected.decision_function(X), atol=1e-3
    )
    assert actual.alphas_[0] < actual.alpha_ < actual.alphas_[-1]


@pytest.mark.parametrize("extra_column_scale", [1, 1e-6, 1e9])
@pytest.mark.parametrize("seed", range(3))
def test_regressor_cv_l1_matches_lasso_cv(seed, extra_column_scale):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(2100, 80))
    y = 5e4 * (features[:, :3].sum(axis=1) + 1.2 * rng.normal(size=2100))
    lasso = linear_model.LassoCV(max_iter=100_000).fit(features[:100], y[:100])
    expected = lasso.score(features[100:], y[100:])
    features[:, -1] *= extra_column_scale
    model = fs.SGDRegressorCV(penalty="l1").fit(features[:100], y[:100])
    assert model.score(features[100:], y[100:]) > expected - 0.03 > 0.5
    assert model.alphas_[0] < model.alpha_ < model.alphas_[-1]


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    "name, loss, y",
    [
        ("SGDRegressor", "squared_error", Y),
        ("SGDRegressor", "poisson", COUNTS),
        ("SGDClassifier", "log_loss", BINARY),
        ("SGDClassifier", "softmax", LABELS),
        ("SGDClassifier", "squared_hinge", LABELS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_l1_grid_ends_where_coefficients_vanish(name, loss, y, fit_intercept):
    options = {"penalty": "l1", "fit_intercept": fit_intercept, "tol": 1e-10}
    if name == "SGDClassifier":
        options["class_weight"] = {1: 3.0}
    search = getattr(fs, name + "CV")(loss, alphas=2, cv=2, **options)
    max_alpha = search.fit(X, y, sample_weight=WEIGHTS).alphas_[-1]
    for factor, has_coefficients in (1.001, False), (0.99, True):
        model = getattr(fs, name)(loss, alpha=factor * max_alpha, **options)
        assert model.fit(X, y, sample_weight=WEIGHTS).coef_.any() == has_coefficients


@parametrize_penalty
@pytest.mark.parametrize(
    "model, y",
    [
        (fs.SGDRegressorCV("huber"), np.column_stack([Y, COUNTS])),
        (fs.SGDClassifierCV("log_loss", class_weight="balanced"), LABELS),
    ],
    ids=["regressor", "classifier"],
)
def test_grid_is_independent_of_storage_and_constant_columns(model, y, penalty):
    model = clone(model).set_params(alphas=3, cv=2, penalty=penalty, tol=1e-8)
    expected = clone(model).fit(X, y, WEIGHTS)
    padded = np.column_stack([X, np.full(240, 0.1), np.zeros(240)])
    padded[:, 3] += 1e6
    for features in padded, sparse.csr_array(padded), make_dask_array(X):
        model.fit(features, y, WEIGHTS)
        assert_allclose(model.alphas_, expected.alphas_, rtol=1e-8)
        assert_allclose(model.cv_scores_, expected.cv_scores_, rtol=1e-3)


@parametrize_penalty
@pytest.mark.parametrize("loss", ["squared_error", "quantile", "poisson"])
def test_grid_is_valid_for_constant_data(loss, penalty):
    model = fs.SGDRegressorCV(loss, penalty=penalty, cv=2)
    assert_allclose(model.fit(X, np.full(240, 2.0)).predict(X), 2.0, rtol=1e-6)
    assert np.isfinite(model.fit(np.ones((240, 2)), COUNTS).alphas_).all()


def test_grid_rejects_nan_in_dask_partition():
    features = X.copy()
    features[75, 2] = np.nan
    with pytest.raises(ValueError, match=r"partition 1: X\[5, 2\] is NaN"):
        fs.SGDRegressorCV().fit(make_dask_array(features), Y)


@pytest.mark.parametrize(
    "options, expected_ratio",
    [({}, None), ({"l1_ratio": 0.5}, 0.5), ({"alphas": [0.1, 1]}, 0.15)],
)
def test_elastic_net_cv_parameters_reproduce_model(options, expected_ratio):
    common = {"penalty": "elasticnet", "tol": 1e-10}
    search = fs.SGDRegressorCV(**common, **options).fit(X, 100 * Y)
    model = fs.SGDRegressor(alpha=search.alpha_, l1_ratio=search.l1_ratio_, **common)
    assert_allclose(model.fit(X, 100 * Y).coef_, search.coef_, atol=1e-3)
    assert expected_ratio in (None, search.l1_ratio_)


@pytest.mark.parametrize("alphas", ["auto", 4, [0.3, 0.01, 0.1]])
@pytest.mark.parametrize(
    "convert, loss",
    [
        (np.asarray, "squared_error"),
        (np.asarray, "squared_epsilon_insensitive"),
        (make_dask_array, "squared_error"),
    ],
)
def test_l1_ratio_sequence_matches_separate_searches(convert, loss, alphas):
    model = fs.SGDRegressorCV(
        loss, penalty="elasticnet", alphas=alphas, cv=2, tol=1e-10
    )
    ratios = [0.5, 1.0, 0.0]
    separate = [clone(model).set_params(l1_ratio=r).fit(X, Y) for r in ratios]
    model.set_params(l1_ratio=ratios).fit(convert(X), Y)
    for name in "alphas_", "l1_ratios_", "cv_scores_", "coef_path_":
        expected = np.concatenate([getattr(search, name) for search in separate])
        assert_allclose(getattr(model, name), expected, atol=1e-4)
    best = max(separate, key=lambda search: search.best_score_)
    assert (model.l1_ratio_, model.alpha_) == approx((best.l1_ratio_, best.alpha_))
    assert_allclose(model.coef_, best.coef_, atol=1e-4)


def test_l1_ratio_sequence_matches_elastic_net_cv():
    options = {"l1_ratio": [0.9, 0.1, 1.0], "alphas": [1, 0.1, 0.01], "tol": 1e-12}
    expected = linear_model.ElasticNetCV(**options).fit(X, Y)
    model = fs.SGDRegressorCV(penalty="elasticnet", **options).fit(X, Y)
    assert (model.l1_ratio_, model.alpha_) == (expected.l1_ratio_, expected.alpha_)
    assert_allclose(-2 * model.cv_scores_, expected.mse_path_.reshape(9, 5), rtol=1e-5)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"l1_ratio": []}, "out of range"),
        ({"l1_ratio": [0.5, 1.5]}, "out of range"),
        ({"l1_ratio": [[0.5]]}, "out of range"),
        ({"l1_ratio": [0.5, np.nan]}, "l1_ratio"),
        ({"l1_ratio": [0.5], "penalty": "l1"}, "pass penalty='elasticnet'"),
        ({"penalty_weight": np.zeros(12)}, "no alpha to choose"),
    ],
)
def test_cv_rejects_invalid_penalty_options(options, message):
    with pytest.raises(ValueError, match=message):
        fs.SGDRegressorCV(**{"penalty": "elasticnet"} | options).fit(X, Y)


@pytest.mark.parametrize(
    "name, loss, y",
    [
        ("SGDRegressor", "squared_error", Y),
        ("SGDRegressor", "squared_error", np.column_stack([Y, COUNTS])),
        ("SGDClassifier", "log_loss", BINARY),
        ("SGDClassifier", "log_loss", LABELS),
        ("SGDClassifier", "softmax", LABELS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_coef_path_holds_each_fit_of_each_fold(name, loss, y):
    alphas, folds = [0.01, 1.0, 0.1], list(model_selection.KFold(2).split(X))
    search = getattr(fs, name + "CV")(loss, alphas=alphas, cv=folds, tol=1e-10)
    expected = [
        [
            getattr(fs, name)(loss, alpha=alpha, tol=1e-10)
            .fit(X[train], y[train])
            .coef_
            for train, _ in folds
        ]
        for alpha in alphas
    ]
    assert_allclose(search.fit(X, y).coef_path_, expected, atol=1e-4, strict=True)


def test_wide_l1_search_is_independent_of_n_jobs():
    features = np.random.default_rng(0).normal(size=(100, 4000))
    model = fs.SGDRegressorCV(penalty="l1", alphas=np.geomspace(1, 0.1, 20), cv=2)
    serial, threaded = (
        clone(model)
        .set_params(n_jobs=n_jobs)
        .fit(features, features[:, :9].sum(axis=1))
        for n_jobs in (1, 2)
    )
    np.testing.assert_array_equal(threaded.coef_path_, serial.coef_path_)


def test_least_squares_cv_solves_one_path_per_fold(monkeypatch):
    calls = Mock(wraps=_problems.path)
    monkeypatch.setattr(_problems, "path", calls)
    fs.SGDRegressorCV(penalty="elasticnet", l1_ratio=[0.5, 1], cv=3).fit(X, Y)
    assert calls.call_count == 3 + 1


@pytest.mark.parametrize("penalty, power", [("l1", 1), ("l2", 0.5)])
def test_grid_treats_penalty_weight_as_column_scale(penalty, power):
    weights = np.geomspace(1e3, 1e-2, 12)
    model = fs.SGDClassifierCV("log_loss", penalty=penalty, cv=2, tol=1e-10)
    expected = clone(model).fit(X / weights**power, BINARY)
    model.set_params(penalty_weight=weights).fit(X, BINARY)
    assert_allclose(model.alphas_, expected.alphas_, rtol=1e-5)
    assert_allclose(model.cv_scores_, expected.cv_scores_, rtol=1e-3)


@pytest.mark.parametrize("convert", [np.asarray, make_dask_array])
@pytest.mark.parametrize("groups", [None, np.arange(12) // 2])
def test_l1_grid_ends_at_threshold_with_unpenalized_columns(groups, convert):
    weights = np.repeat([0.0, 2.0, 1.0], [2, 4, 6])
    options = {"penalty": "l1", "penalty_weight": weights, "penalty_groups": groups}
    search = fs.SGDRegressorCV(alphas=3, cv=2, **options).fit(convert(X), Y)
    assert search.coef_path_[..., :2].all()
    for factor, has_coefficients in (1.0, False), (0.99, True):
        model = fs.SGDRegressor(alpha=factor * search.alphas_[-1], **options)
        assert model.fit(X, Y).coef_[2:].any() == has_coefficients


@pytest.mark.parametrize("scale", [1, 1e3])
def test_neg_log_loss_matches_scikit_learn_with_clipping(scale):
    scores = scale * SIGNAL[:, None]
    rows = Rows(X, Targets(BINARY, np.arange(2)), WEIGHTS)
    (actual,) = compute_log_likelihoods(LOSSES["log_loss"], scores[None], rows)
    expected = metrics.log_loss(BINARY, expit(scores * [-1, 1]), sample_weight=WEIGHTS)
    assert actual == approx(-expected)


# The fold without the class has no optimal intercept for it, so the fit may warn.
@pytest.mark.filterwarnings("ignore::fastsgd.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore:The least populated class")
@pytest.mark.parametrize("loss", ["softmax", "log_loss"])
@pytest.mark.parametrize("convert", [np.asarray, make_dask_array])
def test_default_score_skips_class_without_training_rows(convert, loss):
    expected = fs.SGDClassifierCV(loss).fit(X, BINARY).score(X, BINARY)
    model = fs.SGDClassifierCV(loss, alphas=[0.01, 100], cv=3)
    model.fit(convert(X), np.r_[2, BINARY[1:]])
    assert model.alpha_ == 0.01
    assert model.score(X, BINARY) == approx(expected, abs=0.03)


@parametrize_penalty
def test_grid_is_robust_to_outlier_in_x(penalty):
    features, y = X[:, :1].copy(), BINARY.copy()
    model = fs.SGDClassifierCV("log_loss", penalty=penalty)
    expected = clone(model).fit(features, y).coef_
    features[0], y[0] = 1e7, 1
    assert_allclose(model.fit(features, y).coef_, expected, rtol=0.2)


def test_classifier_cv_learns_rare_class():
    rng = np.random.default_rng(1)
    features = rng.normal(size=(5000, 10))
    y = rng.random(5000) < 1 / (1 + np.exp(5.1 - features[:, 0]))
    model = fs.SGDClassifierCV("log_loss").fit(features, y)
    assert y.mean() == approx(0.01, abs=0.003)
    assert model.coef_[0, 0] == approx(1, abs=0.4)


@pytest.mark.parametrize(
    "model, y, metric",
    [
        (fs.SGDClassifierCV("log_loss"), BINARY, metrics.log_loss),
        (fs.SGDClassifierCV("softmax", class_weight={0: 4}), LABELS, metrics.log_loss),
        (fs.SGDClassifierCV("hinge"), BINARY, metrics.hinge_loss),
        (fs.SGDRegressorCV(), Y, metrics.mean_squared_error),
        (fs.SGDRegressorCV("absolute_error"), Y, metrics.mean_absolute_error),
        (fs.SGDRegressorCV("poisson"), COUNTS, metrics.mean_poisson_deviance),
    ],
    ids=lambda value: getattr(value, "loss", ""),
)
def test_default_score_is_negated_held_out_loss(model, y, metric):
    train, test = np.arange(160), np.arange(160, 240)
    search = clone(model).set_params(alphas=[0.05], cv=[(train, test)], tol=1e-10)
    search.fit(X, y, WEIGHTS)
    all_train_rows = [(train, train)]
    fitted = clone(search).set_params(cv=all_train_rows)
    fitted.fit(X[train], y[train], WEIGHTS[train])
    method = {"log_loss": "predict_proba", "hinge_loss": "decision_function"}
    predictions = getattr(fitted, method.get(metric.__name__, "predict"))(X[test])
    weights = WEIGHTS * np.where((y == 0) & (model.loss == "softmax"), 4, 1)
    expected = metric(y[test], predictions, sample_weight=weights[test])
    factor = 0.5 if model.loss in ("squared_error", "poisson") else 1.0
    assert search.best_score_ == approx(-factor * expected, rel=1e-4)


@pytest.mark.parametrize("outlier_loss", [1e18, np.inf])
def test_select_best_ignores_rounding_in_fold_with_outlier(outlier_loss):
    scores = -np.array([[outlier_loss * (1 + 2**-52), 1.0], [outlier_loss, 2.0]])
    assert select_best_index(np.array([1e-3, 100]), scores) == 0


@pytest.mark.parametrize("name", ["SGDClassifierCV", "SGDRegressorCV"])
@pytest.mark.parametrize("request_kind", ["default", "alias", "self"])
def test_cv_routes_groups_to_splitter(name, request_kind):
    model = getattr(fs, name)(alphas=3, cv=model_selection.GroupKFold(3))
    scaled = StandardScaler().fit_transform(X)
    expected = clone(model).fit(scaled, BINARY, groups=GROUPS).cv_scores_
    with sklearn.config_context(enable_metadata_routing=True):
        if request_kind == "alias":
            model.cv.set_split_request(groups="site")
        elif request_kind == "self":
            model.set_fit_request(groups=True)
        metadata = {"site" if request_kind == "alias" else "groups": GROUPS}
        make_pipeline(StandardScaler(), model).fit(X, BINARY, **metadata)
        assert_allclose(model.cv_scores_, expected)
        assert_allclose(
            clone(model).fit(scaled, BINARY, **metadata).cv_scores_, expected
        )


@pytest.mark.parametrize("inner_cv", [None, model_selection.GroupKFold(2)], ids=str)
def test_cv_routes_groups_and_weights_in_nested_search(inner_cv):
    with sklearn.config_context(enable_metadata_routing=True):
        model = fs.SGDRegressorCV(alphas=3, cv=inner_cv)
        model.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        results = model_selection.cross_validate(
            model,
            X,
            Y,
            cv=model_selection.GroupKFold(2),
            params={"groups": GROUPS, "sample_weight": WEIGHTS},
            error_score="raise",
        )
    assert results["test_score"].min() > 0.2


@pytest.mark.parametrize("routing", [False, True])
def test_cv_rejects_unknown_metadata(routing):
    with (
        sklearn.config_context(enable_metadata_routing=routing),
        pytest.raises(TypeError, match=r"unexpected argument.*site"),
    ):
        fs.SGDRegressorCV().fit(X, Y, site=GROUPS)


def test_cv_routing_does_not_consume_fold_generator():
    with sklearn.config_context(enable_metadata_routing=True):
        model = fs.SGDRegressorCV(alphas=2, cv=model_selection.KFold(3).split(X))
        assert model.fit(X, Y, WEIGHTS).cv_scores_.shape == (2, 3)
