"""Accuracy and robustness of a Stream's adaptive steps."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.datasets import load_digits
from test_stream import CONFIGURATIONS, make_stream

import fastsgd as fs
from support import reference as ref
from support.comparison import assert_bitwise_equal, assert_close
from support.problems import convert_matrix, make_problem, make_weights

DENSITIES = np.linspace(0.05, 1, 11)


def fit(X, y, loss="squared_error", **options):
    return fs.Stream(loss, **options).update(X, y).result()


def distance(x, other):
    return np.linalg.norm(x - other) / np.linalg.norm(other)


def regression(n=4000, d=5):
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(n, d)), np.arange(1.0, d + 1)
    return X, X @ w + rng.normal(size=n), w


def check_near_optimum(loss, configuration, weights=None):
    X, y = make_problem(loss, n=200, density=DENSITIES)
    X[:, -1] += 0.5
    constraint, penalties = CONFIGURATIONS[configuration]
    risk = fs.EmpiricalRisk(X, y, loss, sample_weight=weights, **penalties)
    best = fs.subgradient_descent(
        risk, constraint.implementation, steps=1000, step_size=0.2, average="suffix"
    )
    rows = np.random.default_rng(0).permutation(60_000) % 200
    stream = make_stream(loss, configuration)
    stream.update(X[rows], y[rows], None if weights is None else weights[rows])
    result = stream.result()
    assert risk.value(result.x, result.intercept) < 1.005 * best.objective
    if constraint.reference:
        assert_close(constraint.reference(result.x), result.x)


@pytest.mark.parametrize("loss", ref.LOSSES)
def test_adaptive_stream_approaches_weighted_optimum_for_each_loss(loss):
    check_near_optimum(loss, "elastic", make_weights(200) ** 2)


@pytest.mark.parametrize("loss", ["squared_error", "softmax"])
@pytest.mark.parametrize("configuration", CONFIGURATIONS)
def test_adaptive_stream_approaches_optimum_for_each_set(loss, configuration):
    check_near_optimum(loss, configuration)


@pytest.mark.parametrize(
    "constraint", [fs.Ball(1), fs.Ball(1, 0.5), fs.L1Ball(1), fs.Simplex()]
)
def test_adaptive_stream_projects_in_scaled_metric(constraint):
    # A Euclidean projection after these steps would settle at another point.
    X, _, _ = regression(20_000, 3)
    X *= [0.5, 1, 3]
    y = X @ [4, 2, 0.5]
    best = fs.subgradient_descent(
        fs.EmpiricalRisk(X, y), constraint, steps=200, step_size=0.1, average=None
    )
    assert distance(fit(X, y, constraint=constraint).x, best.x) < 0.05


@pytest.mark.parametrize("loss", ["squared_error", "softmax"])
@pytest.mark.parametrize("configuration", CONFIGURATIONS)
def test_adaptive_stream_is_independent_of_storage(isa, loss, configuration):
    X, y = make_problem(loss, n=120, density=DENSITIES)
    X[70, 3], X[80, -1], X[90, 5] = 2.0**20, 2.0**20, 2.0**6
    expected = make_stream(loss, configuration).update(X, y).result()
    for forms in [("csr32",)] * 3, [("csr64", "float32"), ("dense",), ("csr32",)]:
        stream = make_stream(loss, configuration)
        for form, rows in zip(forms, np.split(np.arange(120), 3), strict=True):
            stream.update(convert_matrix(X[rows], *form), y[rows])
        assert_close(stream.result().x, expected.x, tol=1e-7)
        assert_close(stream.result().intercept, expected.intercept, tol=1e-7)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_adaptive_stream_is_invariant_to_scale_and_shift(loss):
    X, y, _ = regression(500)
    units = np.array([1e-100, 1e-3, 1, 7, 1e100])
    moved = fit(X * units + [0, 0, 1.7e9, -3, 0], 1e-4 * y + 1e4, loss)
    assert_close(moved.x * units * 1e4, fit(X, y, loss).x, tol=1e-4)


def test_adaptive_stream_fits_increasing_timestamp():
    X, y, w = regression()
    X = np.column_stack([X, 1.7e9 + 60 * np.arange(len(y))])
    y += 1e-4 * X[:, -1]
    stream = fs.Stream().update(convert_matrix(X, "csr32"), y)
    assert distance(stream.result().x[:-1], w) < 0.03
    assert stream.result().x[-1] == pytest.approx(1e-4, rel=0.03)
    assert np.mean((stream.predict(X) - y) ** 2) < 1.1


@pytest.mark.parametrize("at", [0, 1, 31, 32, 2000, 3999])
@pytest.mark.parametrize("where", ["entry", "row"])
@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "poisson"])
def test_adaptive_stream_is_robust_to_one_outlier(at, where, loss):
    X, y, _ = regression()
    if loss == "poisson":
        y = np.round(np.exp(y / 10))
    clean = fit(X, y, loss)
    X[at, 0 if where == "entry" else slice(None)] *= 1e7
    stream = fs.Stream(loss).update(X, y)
    assert distance(stream.result().x, clean.x) < 0.005
    assert stream.result().intercept == pytest.approx(clean.intercept, abs=0.01)
    assert stream.ignored == 1


@pytest.mark.parametrize("index", [0, 1, 31, 32, 2000, 3999])
def test_adaptive_stream_with_absolute_error_is_robust_to_one_target(index):
    X, y, _ = regression()
    clean = fit(X, y, "absolute_error")
    y[index] = 1e7
    result = fit(X, y, "absolute_error")
    assert distance(result.x, clean.x) < 0.005
    assert result.intercept == pytest.approx(clean.intercept, abs=0.01)


@pytest.mark.parametrize("nth", [0, 1, 2])
@pytest.mark.parametrize("factor", [1e7, 1e-3])
def test_adaptive_stream_recovers_from_outlier_in_rare_column(nth, factor):
    X, y, _ = regression()
    rare = np.zeros(len(y))
    rare[100::40] = 1
    y += 5 * rare
    rare[100 + 40 * nth] *= factor
    assert fit(np.column_stack([X, rare]), y).x[-1] == pytest.approx(5, rel=0.1)


def test_adaptive_stream_skips_entire_outlier_row():
    X, y, _ = regression()
    X[3000] = [1e7, 40, 0, 0, 0]  # By itself, the 40 would pass as a record.
    without = fit(np.delete(X, 3000, axis=0), np.delete(y, 3000))
    assert distance(fit(X, y).x, without.x) < 1e-5


def test_adaptive_stream_follows_permanent_scale_change():
    X, y, w = regression()
    X[100:] *= 1e6
    y[100:] *= -1e6
    stream = fs.Stream().update(X, y)
    assert distance(stream.result().x, -w) < 0.03
    # A gate of 16 must grow fourfold to a million.
    assert 0 < stream.ignored <= 8 + 2


def test_adaptive_stream_fits_heavy_tailed_columns():
    rng = np.random.default_rng(0)
    X, w = np.exp(2 * rng.normal(size=(50_000, 5))), np.array([1, -1, 2, -2, 0]) / 4
    y = X @ w + rng.logistic(size=50_000) > 0
    risk, result = fs.EmpiricalRisk(X, y, "log_loss"), fit(X, y, "log_loss")
    assert risk.value(result.x, result.intercept) < 1.03 * risk.value(w)


def test_adaptive_stream_fits_quantile_under_strong_signal():
    X, y, w = regression(20_000)
    y += 1000 * X @ w
    stream = fs.Stream(fs.losses.Quantile(0.9)).update(X, y)
    assert np.mean(y < stream.predict(X)) == pytest.approx(0.9, abs=0.01)


def test_adaptive_stream_penalizes_inactive_column():
    y = np.append(np.tile([5.0, -5.0], 50), np.random.default_rng(0).normal(size=9000))
    X = sparse.csr_array(np.where(np.abs(y) == 5, np.sign(y), 0)[:, None])
    assert fit(X, y, l1=0.1, average=None, fit_intercept=False).x == 0
    assert fit(X, y, average=None, fit_intercept=False).x > 4


def test_adaptive_stream_keeps_accurate_x0_and_corrects_inaccurate_x0():
    X, y, w = regression(d=40)
    start = fs.Result(w, 0.0, None, 0)
    assert distance(fit(X[:40], y[:40], x0=start).x, w) < 0.02
    assert distance(fit(X, y, x0=-100 * w).x, w) < 0.1


def test_adaptive_stream_progressive_loss_is_that_of_predict():
    X, y, _ = regression(60)
    X[50, 0] *= 1e4
    stream, losses = fs.Stream(), []
    for x, target in zip(X, y, strict=True):
        losses.append((stream.predict(x) - target) ** 2 / 2)
        stream.update(x, target)
        assert stream.progressive_loss == pytest.approx(np.mean(losses))
    assert stream.ignored == 1


@pytest.mark.parametrize("loss", ["squared_error", "poisson", "hinge"])
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_adaptive_stream_fits_constant_data(loss, value):
    result = fit(np.full((99, 2), value), np.full(99, value), loss, l2=1.0)
    assert not result.x.any()
    assert ref.LOSSES[loss].value(result.intercept, value) < 0.01


def test_adaptive_stream_raises_on_overflowing_squares():
    X, y, _ = regression(50)
    stream = fs.Stream()
    with pytest.raises(fs.DivergenceError, match="rescale X and y"):
        stream.update(X, 1e200 * y)
    assert np.isfinite(stream.result().x).all()


@pytest.mark.parametrize("storage", ["dense", "csr32"])
@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "huber"])
@pytest.mark.parametrize(
    ("x_unit", "y_unit"), [(1e-200, 1e-200), (1, 1e-200), (1e-280, 1e-280), (1, 1e-140)]
)
def test_adaptive_stream_fits_underflowing_squares(isa, x_unit, y_unit, loss, storage):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 2))
    y = X @ [1, 2] + 3 + 0.1 * rng.normal(size=3000)
    result = (
        fs.Stream(loss).update(convert_matrix(X * x_unit, storage), y * y_unit).result()
    )
    np.testing.assert_allclose(result.x * x_unit / y_unit, [1, 2], atol=0.02)
    assert result.intercept / y_unit == pytest.approx(3, abs=0.02)


@pytest.mark.parametrize("units", [(1, 1e307), (1e200, 1e305), (1e-299, 1e10)])
def test_adaptive_stream_raises_on_overflowing_model(isa, units):
    X = np.random.default_rng(0).normal(size=(20_000, 3))
    stream = fs.Stream("quantile")
    with pytest.raises(fs.DivergenceError, match="rescale X and y"):
        stream.update(X[:, :2] * units[0], X @ [1, 2, 1] * units[1]).result()


def make_one_hot_rows(rng, row_count, field_count=20, level_count=1000):
    levels = rng.integers(level_count, size=(row_count, field_count))
    indices = (levels + level_count * np.arange(field_count)).ravel()
    indptr = np.arange(0, len(indices) + 1, field_count)
    shape = row_count, field_count * level_count
    return sparse.csr_array((np.ones(len(indices)), indices, indptr), shape)


# One count each for a full covariance, a diagonal one, and two experts.
parametrize_column_count = pytest.mark.parametrize("column_count", [5, 200, 2000])


def pad_columns(X, column_count):
    empty = sparse.csr_array((len(X), column_count - X.shape[1]))
    return sparse.hstack([sparse.csr_array(X), empty], format="csr")


@pytest.mark.parametrize("rate", [0.005, 0.025, 0.5])
def test_adaptive_stream_is_calibrated_on_uninformative_fields(rate):
    rng = np.random.default_rng(0)
    X, y = make_one_hot_rows(rng, 100_000), rng.random(100_000) < rate
    stream = fs.Stream("log_loss").update(X, y)
    assert expit(stream.predict(X)).mean() == pytest.approx(y.mean(), rel=0.05)
    entropy = -np.mean(np.log(np.where(y, y.mean(), 1 - y.mean())))
    assert stream.progressive_loss < 1.01 * entropy


@parametrize_column_count
@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_adaptive_stream_is_calibrated_on_zero_inflated_counts(unit, column_count):
    rng = np.random.default_rng(0)
    X = pad_columns(rng.normal(size=(20_000, 5)), column_count)
    y = unit * (rng.random(20_000) < 0.01) * rng.poisson(1000, 20_000)
    means = np.exp(fs.Stream("poisson").update(X, y).predict(X))
    assert means.mean() == pytest.approx(y.mean(), rel=0.1)


@parametrize_column_count
@pytest.mark.parametrize("options", [{}, {"half_life": 500}, {"l1": 1e-3}])
def test_adaptive_stream_follows_sign_change(options, column_count):
    X, y, w = regression(60_000)
    y[50_000:] *= -1
    result = fit(pad_columns(X, column_count), y, **options)
    assert distance(result.x[:5], -w) < 0.02


@parametrize_column_count
def test_adaptive_stream_learns_rare_column_with_large_effect(column_count):
    X, y, w = regression(20_000, 4)
    X = np.column_stack([X, np.arange(20_000) % 4000 == 2000])
    stream = fs.Stream().update(pad_columns(X, column_count), y + 1e4 * X[:, 4])
    np.testing.assert_allclose(stream.result().x[:5], [*w, 1e4], rtol=0.05)
    assert stream.ignored == 0


@parametrize_column_count
@pytest.mark.parametrize("effect", [30, 1e4])
def test_adaptive_stream_learns_rare_column_among_irrelevant_ones(column_count, effect):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, column_count))
    X[:, 0] = np.arange(20_000) % 4000 == 2000
    y = effect * X[:, 0] + X[:, 1] + rng.normal(size=20_000)
    np.testing.assert_allclose(fit(X, y).x[:2], [effect, 1], rtol=0.05)


@pytest.mark.parametrize("options", [{}, {"half_life": 1000}], ids=str)
@pytest.mark.parametrize("loss", ["huber", "absolute_error", "quantile", "gamma"])
def test_rare_column_does_not_diverge_in_linear_region_of_loss(loss, options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 28))
    X[:, :8] = 0
    for column in range(8):
        X[rng.choice(3000, column + 1), column] = 1
    y = X[:, 8] - 10 * X[:, :8].sum(axis=1) + rng.normal(size=3000)
    x = fit(X, np.exp(y) if loss == "gamma" else y, loss, **options).x
    assert np.abs(x[:8]).max() < 20


def test_rare_column_does_not_diverge_with_softmax():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 26))
    X[:, :6] = 0
    scores = X[:, 6:9].sum(axis=1)
    y = 9 * scores + rng.logistic(size=3000) > 0
    for column in range(6):
        rows = rng.choice(np.flatnonzero(scores < -2), 2 * column + 2)
        X[rows, column], y[rows] = 1, True
    x = fit(X, y, "softmax", n_classes=2).x
    assert np.abs(x[:, :6]).max() < 100


@pytest.mark.parametrize("seed", range(3))
def test_diagonal_filter_is_no_more_sensitive_to_one_target_than_lstsq(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(20_000, 600))
    w = rng.normal(size=600) / np.sqrt(600)
    y = X @ w + rng.normal(size=20_000)
    y[5000] = 1e4
    reference = np.linalg.solve(X.T @ X, X.T @ y)
    assert np.linalg.norm(fit(X, y).x - w) < np.linalg.norm(reference - w)


@parametrize_column_count
@pytest.mark.parametrize(
    ("options", "compute_weights"),
    [
        ({"half_life": 100}, lambda t: 2.0 ** ((t - t[-1]) / 100)),
        ({"average": "uniform"}, np.ones_like),
        ({"average": "weighted"}, lambda t: t),
    ],
)
def test_adaptive_stream_weighs_rows_as_requested(
    options, compute_weights, column_count
):
    t = np.arange(1.0, 5001)
    y = np.cos(t) + (t > 4900) + t / 5000
    result = fit(sparse.csr_array((5000, column_count)), y, **options)
    expected = np.average(y, weights=compute_weights(t))
    assert result.intercept == pytest.approx(expected, rel=0.005)


def test_adaptive_stream_with_l1_has_exact_zeros():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(10_000, 50))
    y = X[:, :3] @ [1, -2, 3] + rng.normal(size=10_000)
    model = fs.SGDRegressor(penalty="l1", alpha=0.1).fit(X, y)
    for x in fit(X, y, l1=0.1).x, model.partial_fit(X[:100], y[:100]).coef_:
        assert np.flatnonzero(x).tolist() == [0, 1, 2]


@pytest.mark.parametrize("start", [None, 0.2])
@pytest.mark.parametrize(("sign", "bound"), [(-1, 0.1), (1, 0.3)])
def test_adaptive_stream_reaches_bounds_exactly(sign, bound, start):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 40))
    x0 = start and np.full(40, start)
    box = fs.Box(0.1, 0.3)
    x = fit(X, sign * 3 * X.sum(axis=1), constraint=box, x0=x0, average="uniform").x
    assert x.tolist() == [bound] * 40


@pytest.mark.parametrize("row_count", [10, 2000])
def test_adaptive_stream_pickle_follows_touched_columns(row_count):
    rng = np.random.default_rng(0)
    X, y = make_one_hot_rows(rng, row_count, 8, 2**17), rng.random(row_count) < 0.5
    stream = fs.Stream("log_loss", l2=1e-4).update(X, y)
    data = pickle.dumps(stream)
    assert len(data) < 5000 + 40 * len(np.unique(X.indices))
    assert_bitwise_equal(
        pickle.loads(data).update(X, y).result(), stream.update(X, y).result()
    )
    model = fs.SGDClassifier("log_loss").partial_fit(X, y).sparsify()
    assert len(pickle.dumps(model)) < 5000 + 16 * model.coef_.nnz
    assert model.partial_fit(X, y).t_ == 2 * row_count + 1


@parametrize_column_count
def test_adaptive_stream_is_unchanged_by_outlier_row(column_count):
    X, y, _ = regression(200)
    X[150] *= 1e7
    expected = fit(pad_columns(np.delete(X, 150, 0), column_count), np.delete(y, 150))
    np.testing.assert_array_equal(fit(pad_columns(X, column_count), y).x, expected.x)


@pytest.mark.parametrize(
    ("loss", "inverse_link"), [("log_loss", expit), ("poisson", np.exp)]
)
@pytest.mark.parametrize(("column_count", "tolerance"), [(20, 0.06), (150, 0.03)])
def test_adaptive_stream_is_calibrated_on_rare_events_in_dense_rows(
    column_count, tolerance, loss, inverse_link
):
    rng = np.random.default_rng(0)
    X, ratios = rng.standard_normal((20_000, column_count), np.float32), []
    for _ in range(8):
        w = rng.normal(scale=column_count**-0.5, size=column_count)
        y = rng.random(len(X)) < expit(X @ w + np.log(0.005))
        stream = fs.Stream(loss, average="uniform").update(X, y)
        ratios.append(inverse_link(stream.predict(X)).mean() / y.mean())
    assert np.mean(ratios) == pytest.approx(1, abs=tolerance)


@pytest.mark.parametrize("unit", [1, 1000])
def test_adaptive_stream_does_not_mistake_gaps_between_counts_for_drift(unit):
    rng = np.random.default_rng(0)
    X, expected_mean = rng.normal(size=(40_000, 5)), 0.001 * unit
    for _ in range(8):
        y = unit * (rng.random(len(X)) < 0.001)
        means = np.exp(fs.Stream("poisson").predict_and_update(X, y)[20_000:])
        ratios = means.reshape(20, -1).mean(axis=1) / expected_mean
        assert ratios.min() > 0.2


def test_adaptive_stream_does_not_mistake_large_residuals_for_drift():
    ratios = []
    for seed in range(8):
        rng, shape = np.random.default_rng(seed), (20_000, 30)
        X = rng.lognormal(sigma=1.5, size=shape) * (rng.random(shape) < 0.2)
        y = np.log1p(X) @ rng.normal(size=30) + rng.normal(size=len(X))
        risk = fs.EmpiricalRisk(X[10_000:], y[10_000:])
        adaptive, uniform = (
            fit(X[:10_000], y[:10_000], average=average)
            for average in ("auto", "uniform")
        )
        ratios.append(
            risk.value(adaptive.x, adaptive.intercept)
            / risk.value(uniform.x, uniform.intercept)
        )
    assert np.mean(ratios) < 1.25


def test_adaptive_stream_limits_coefficients_of_separable_classes():
    batches = np.random.default_rng(0).normal(size=(20, 2000, 8))
    slopes = [fit(X, X[:, 0] + X[:, 1] > 0, "log_loss").x.max() for X in batches]
    assert 10 < np.mean(slopes) < 24


def test_diagonal_filter_fits_correlated_pixels():
    X, y = load_digits(return_X_y=True)
    X = np.repeat(X, 3, axis=1)
    order = np.random.default_rng(0).permutation(len(y))
    stream = fs.Stream("softmax", n_classes=10).update(X[order], y[order])
    assert stream.progressive_loss < 0.2638  # The curvature at the mode gives 0.2643.
