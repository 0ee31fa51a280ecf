"""Each example runs, saves its figure, and produces the documented results."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from sklearn.metrics import roc_auc_score

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(monkeypatch, tmp_path):
    def run_script(name, saves_figure=True):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path)])
        script_globals = runpy.run_path(
            str(EXAMPLES / f"{name}.py"), run_name="__main__"
        )
        if saves_figure:
            assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return SimpleNamespace(**script_globals)

    return run_script


def test_gaussian_mean_example_matches_sample_mean(run_example):
    namespace = run_example("gaussian_mean")
    assert namespace.unconstrained.x[0] == approx(namespace.sample_mean, rel=1e-12)
    assert namespace.result.objective < namespace.result.bound == approx(2.5e-4)


def test_coin_example_estimates_probability(run_example):
    namespace = run_example("coin")
    assert list(namespace.sample_sizes.values()) == [16_588, 26_492, 250_000, 10**8]
    assert np.mean(namespace.estimates) == approx(0.3, abs=0.005)
    assert np.std(namespace.estimates) == approx(0.017, rel=0.2)


def test_mixture_example_reaches_stationary_points(run_example):
    namespace = run_example("mixture")
    assert list(namespace.final_iterates.values()) == approx([2, 2, 0, -2], rel=0.02)
    assert namespace.result.bound is None


def test_rates_example_matches_theoretical_exponents(run_example):
    namespace = run_example("rates")
    assert list(namespace.exponents.values()) == approx([-0.5, -1], abs=0.1)
    assert 0.1 < min(namespace.bound_ratios) < max(namespace.bound_ratios) < 1


def test_population_example_satisfies_bounds(run_example):
    namespace = run_example("population")
    assert np.all(np.diff(namespace.excess_risks) < 0)
    assert np.all(np.less(namespace.excess_risks, namespace.bounds))
    assert namespace.excess_risks[-1] < 0.002


def test_kernel_example_reaches_accuracy(run_example):
    namespace = run_example("kernel")
    assert namespace.accuracy > 0.95
    assert namespace.result.bound == approx(0.01, rel=1e-4)


def test_portfolio_example_approaches_optimum(run_example):
    namespace = run_example("portfolio")
    assert namespace.result.x == approx(namespace.optimum.x, abs=0.03)
    assert (
        0
        < namespace.result.objective - namespace.optimum.objective
        < namespace.result.bound
    )


def test_signs_example_satisfies_constraints(run_example):
    namespace = run_example("signs")
    assert namespace.unconstrained.coef_[namespace.X.columns.get_loc("age")] < 0
    assert namespace.coefficients.loc[namespace.RISK_FACTORS, "constrained"].min() == 0
    hdl = namespace.coefficients.loc["hdl"]
    assert hdl["constrained"] == 0 < hdl["unconstrained"]
    assert namespace.scores["constrained"] > namespace.scores["unconstrained"] - 0.02


def test_lasso_path_example_recovers_support(run_example):
    namespace = run_example("lasso_path")
    assert np.flatnonzero(namespace.results[0].x).tolist() == [0]
    assert set(namespace.largest_columns) == set(namespace.TRUE_COEFFICIENTS)
    assert namespace.l1_grid[-1] < namespace.model.alpha_ < namespace.l1_grid[0]


def test_text_stream_example_reaches_accuracy(run_example):
    namespace = run_example("text_stream", saves_figure=False)
    assert list(namespace.model.classes_) == sorted(namespace.PACKAGES)
    assert np.mean(namespace.accuracies[-3:]) > 0.8


def test_parquet_stream_example_resumes_and_serves_sparse_model(run_example):
    namespace = run_example("parquet_stream", saves_figure=False)
    log = pd.read_parquet(namespace.log_path)
    y = log.pop("clicked")
    uninterrupted = namespace.train_stream(
        namespace.log_path, namespace.checkpoint_path.with_stem("uninterrupted")
    )
    x = namespace.stream.result().x
    assert np.array_equal(x, uninterrupted.result().x)
    assert 0 < np.count_nonzero(x) < log["user"].nunique() / 2
    scores = namespace.server.predict(log)
    np.testing.assert_allclose(scores, uninterrupted.predict(log), atol=1e-12)
    assert roc_auc_score(y, scores) > 0.6
