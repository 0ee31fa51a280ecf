"""`penalty_weight` and `penalty_groups` in the estimators."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest

from fastsgd.estimators import (
    SGDClassifier,
    SGDClassifierCV,
    SGDRegressor,
    SGDRegressorCV,
)
from support.certificates import Case, make_noisy_problem

COLUMNS = list("abcdef")
WEIGHTS, GROUPS = np.array([0, 2, 2, 1, 1, 1.0]), np.array([0, 1, 1, 2, 2, 3])
ARGUMENTS = {
    "penalty_weight": {"a": 0, "b": 2, "c": 2},
    "penalty_groups": {"b": "x", "c": "x", "d": "y", "e": "y"},
}
ELASTIC_NET = {"penalty": "elasticnet", "l1_ratio": 0.75}


def make_case(X, y, loss, alpha, weights=WEIGHTS, groups=GROUPS):
    terms = {"penalty_weight": weights, "penalty_groups": groups}
    return Case(X, y, loss, l2=0.25 * alpha, l1=0.75 * alpha, **terms)


def assert_optimal(case, coef, intercept):
    value = case.reference_risk.value(np.squeeze(coef), np.squeeze(intercept))
    assert value == pytest.approx(case.optimum, rel=1e-6)


@pytest.mark.parametrize(
    ("estimator_class", "loss"),
    [
        (SGDRegressor, "squared_error"),
        (SGDRegressorCV, "squared_error"),
        (SGDClassifier, "softmax"),
        (SGDClassifierCV, "log_loss"),
    ],
)
def test_fit_matches_cvxpy(estimator_class, loss):
    X, y = make_noisy_problem(loss)
    model = estimator_class(loss, **ELASTIC_NET, **ARGUMENTS)
    if hasattr(model, "alpha"):
        model.set_params(alpha=0.02)
    model = pickle.loads(pickle.dumps(model.fit(pd.DataFrame(X, columns=COLUMNS), y)))
    case = make_case(X, y, loss, getattr(model, "alpha_", 0.02))
    assert_optimal(case, model.coef_, model.intercept_)
    assert model.get_params().items() >= ARGUMENTS.items()


@pytest.mark.usefixtures("synchronous_scheduler")
def test_each_one_vs_rest_model_is_penalized_on_dask():
    X, y = make_noisy_problem("softmax")
    model = SGDClassifier("log_loss", alpha=0.02, **ELASTIC_NET)
    model.set_params(penalty_weight=WEIGHTS, penalty_groups=GROUPS)
    model.fit(da.from_array(X, (40, -1)), da.from_array(y, 40))
    for label in range(3):
        case = make_case(X, y == label, "log_loss", 0.02)
        assert_optimal(case, model.coef_[label], model.intercept_[label])


def test_weight_rows_are_matched_to_classes():
    X, y = make_noisy_problem("softmax")
    classes, weights = np.array(["p", "q", "r"]), np.outer([1, 3, 9], WEIGHTS)
    model = SGDClassifier("softmax", alpha=0.01, **ELASTIC_NET)
    model.set_params(penalty_weight=pd.DataFrame(weights, classes)[::-1])
    model.fit(X, classes[y])
    case = make_case(X, y, "softmax", 0.01, weights, None)
    assert_optimal(case, model.coef_, model.intercept_)


@pytest.mark.parametrize("name", ["penalty_weight", "penalty_groups"])
def test_first_order_fit_rejects_argument(name):
    X, y = make_noisy_problem("log_loss")
    argument = {name: GROUPS}
    for parameters in {"learning_rate": "constant"}, {"loss": "perceptron"}:
        with pytest.raises(ValueError, match=f"{name}=.*learning_rate='auto'"):
            SGDClassifier(penalty="l1", **parameters, **argument).fit(X, y)
    streamed = SGDClassifier(penalty="l1").partial_fit(X, y)
    for model in SGDClassifier(), streamed, pickle.loads(pickle.dumps(streamed)):
        with pytest.raises(ValueError, match=f"partial_fit.*{name}=.*call fit"):
            model.set_params(**argument).partial_fit(X, y)


def test_groups_without_l1_warn():
    with pytest.warns(UserWarning, match="penalty_groups=.*penalty='l1'") as caught:
        SGDRegressor(penalty_groups=GROUPS).fit(*make_noisy_problem("squared_error"))
    assert caught[0].filename == __file__
