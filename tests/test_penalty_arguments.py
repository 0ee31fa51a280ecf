"""The forms of `penalty_weight` and `penalty_groups`, and what rejects them."""

import pickle

import numpy as np
import pandas as pd
import pytest

import fastsgd as fs
from fastsgd.constraints import UNCONSTRAINED
from support import reference as ref
from support.problems import make_problem

COLUMNS = ["age", "north", "south", "dose"]
WEIGHTS, GROUPS = np.array([0, 2, 2, 1.0]), np.array([5, 1, 1, 0])
STRENGTHS = {"l2": 0.3, "l1": 0.2}


def make_risk(loss="squared_error", columns=COLUMNS, **terms):
    X, y = make_problem(loss, d=4)
    X = X if columns is None else pd.DataFrame(X, columns=columns)
    return fs.EmpiricalRisk(X, y, loss, **STRENGTHS, **terms)


def assert_value_matches(risk, weights, groups):
    X, y = make_problem(risk.loss.name, d=4)
    expected = ref.Risk(
        X,
        y,
        ref.LOSSES[risk.loss.name],
        penalty_weight=weights,
        penalty_groups=groups,
        **STRENGTHS,
    )
    x = np.random.default_rng(0).normal(size=risk.shape)
    assert risk.value(x) == pytest.approx(expected.value(x), rel=1e-13)


def test_value_matches_hand_computed_penalty():
    risk = fs.EmpiricalRisk(
        np.zeros((1, 3)),
        [0],
        l2=2,
        l1=1,
        penalty_weight=[3, 3, 0],
        penalty_groups=[0, 0, 1],
    )
    assert risk.value([3, -4, 9]) == pytest.approx(3 * 25 + np.sqrt(2) * 3 * 5)


@pytest.mark.parametrize("loss", ["squared_error", "softmax"])
@pytest.mark.parametrize(
    ("weights", "groups"),
    [
        (WEIGHTS, GROUPS),
        ([0, 2, 2, 1], ["1", 1, 1.0, "dose"]),
        ({"age": 0, "north": 2, "south": 2}, {"north": "region", "south": "region"}),
        ({0: 0, 1: 2, "south": 2}, {1: ("a", 1), 2: ("a", 1)}),
        (pd.Series(WEIGHTS, COLUMNS)[::-1], pd.Series(list("abbc"), COLUMNS)[::-1]),
    ],
    ids=["array", "list", "names", "indices", "series"],
)
def test_argument_forms_give_same_value(loss, weights, groups):
    risk = make_risk(loss, penalty_weight=weights, penalty_groups=groups)
    assert_value_matches(risk, WEIGHTS, GROUPS)
    assert_value_matches(pickle.loads(pickle.dumps(risk)), WEIGHTS, GROUPS)


@pytest.mark.parametrize("loss", ["squared_error", "softmax"])
def test_columns_option_makes_one_group_per_column(loss):
    assert_value_matches(make_risk(loss, penalty_groups="columns"), None, np.arange(4))


def test_softmax_accepts_one_value_per_coefficient():
    groups = np.arange(12).reshape(3, 4) % 5
    risk = make_risk("softmax", penalty_weight=groups / 2, penalty_groups=groups)
    assert_value_matches(risk, groups / 2, groups)


def test_integer_column_labels_are_matched_by_label():
    risk = make_risk(columns=[3, 0, 1, 2], penalty_weight={3: 0, 0: 2, 1: 2})
    assert_value_matches(risk, WEIGHTS, None)


def test_risk_copies_weights():
    weights = WEIGHTS.copy()
    risk = make_risk(penalty_weight=weights)
    weights[:] = 7
    assert_value_matches(risk, WEIGHTS, None)


def test_repr_shows_weights_and_groups():
    text = repr(make_risk(penalty_weight=WEIGHTS, penalty_groups=GROUPS))
    assert "l1=0.2, penalty_weight from 0 to 2, 3 penalty_groups, fit_intercept" in text


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("penalty_weight", [1, -2, 1, 1], r"\[1\]=-2.0 is out of range; pass"),
        ("penalty_weight", -1, r"shape \(\); pass shape \(4,\)"),
        ("penalty_weight", [1, np.inf, 1, 1], r"\[1\] is inf"),
        ("penalty_weight", [1, np.nan, 1, 1], r"\[1\] is NaN"),
        ("penalty_weight", [1, 1], r"shape \(2,\); pass shape \(4,\)"),
        ("penalty_weight", np.ones((3, 4)), r"shape \(3, 4\); pass shape \(4,\)"),
        ("penalty_weight", "columns", "encode it as real numbers"),
        ("penalty_weight", {"age": -1}, r"\['age'\]=-1.0 is out of range"),
        ("penalty_weight", {"age": "0"}, r"\['age'\]='0' is not a number"),
        ("penalty_weight", {"sex": 0}, "key 'sex'.*pass one of.*'age'"),
        ("penalty_weight", {"age": 0, 0: 1}, "both 'age' and 0"),
        ("penalty_weight", pd.Series(1.0, list("abcd")), "do not match"),
        ("penalty_groups", "rows", "'rows' is unknown; pass 'columns'"),
        ("penalty_groups", 2, r"shape \(\); pass shape \(4,\)"),
        ("penalty_groups", [], r"shape \(0,\); pass shape \(4,\)"),
        ("penalty_groups", [[0, 1], [2, 3]], r"shape \(2, 2\); pass shape \(4,\)"),
        ("penalty_groups", [[0], [1, 2, 3]], r"\[0\], which is not a label"),
        ("penalty_groups", [0, 0, None, 1], "None, which is not a label"),
        ("penalty_groups", np.array([0, 0, np.nan, 1]), "nan, which is not a label"),
        ("penalty_groups", [0, 0, pd.NA, 1], "<NA>, which is not a label"),
        ("penalty_groups", {"age": ["north"]}, "which is not a label"),
        ("penalty_groups", {"region": ["north"]}, "key 'region'"),
    ],
)
def test_invalid_argument_is_named_with_remedy(name, value, message):
    with pytest.raises((TypeError, ValueError), match=f"^{name}.*{message}"):
        make_risk(**{name: value})


def test_name_without_frame_is_rejected():
    with pytest.raises(ValueError, match=r"key 'age'.*0 to 3, or X as a data frame"):
        make_risk(columns=None, penalty_weight={"age": 0})


def test_unequal_weights_in_group_are_rejected():
    with pytest.raises(
        ValueError, match="2 for column 'north' and 1 for column 'south'"
    ):
        make_risk(penalty_weight={"north": 2}, penalty_groups=GROUPS)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (fs.L1Ball(1), "constraint=L1Ball"),
        (fs.Simplex(), "constraint=Simplex"),
        (fs.Box(-1, 1), "bound -1 on column 'north'"),
        (fs.Box(0, [1, np.inf, 2, 1]), "bound 2 on column 'south'"),
    ],
)
def test_groups_reject_constraint_without_certificate(constraint, message):
    with pytest.raises(ValueError, match=f"penalty_groups has no certif.*{message}"):
        fs.minimize(make_risk(penalty_groups=GROUPS), constraint)


@pytest.mark.parametrize(
    "method", [fs.sgd, fs.subgradient_descent, fs.coordinate_descent, fs.plan]
)
@pytest.mark.parametrize("name", ["penalty_weight", "penalty_groups"])
def test_first_order_method_rejects_argument(method, name):
    with pytest.raises(ValueError, match=f"has {name}; use minimize"):
        method(make_risk(**{name: GROUPS}), steps=10)


def test_kkt_scores_use_group_norms_and_weights():
    penalty = make_risk(penalty_weight=WEIGHTS, penalty_groups=GROUPS).penalty
    v = np.array([0.0, 3, -4, -1])
    for constraint, norm, last in (UNCONSTRAINED, 5, 1), (fs.Box(0), 3, 0):
        score = norm / (2 * np.sqrt(2))
        scores = penalty.compute_kkt_scores(v, constraint)
        np.testing.assert_allclose(scores, [np.inf, score, score, last])


def test_selected_columns_keep_penalty_of_split_group():
    penalty = make_risk(penalty_weight=WEIGHTS, penalty_groups=GROUPS).penalty
    selected = penalty.select_columns(np.array([1, 3]))
    expected = penalty.compute_value(np.array([0, 3.0, 0, -1]))
    assert selected.compute_value(np.array([3.0, -1])) == pytest.approx(expected)
