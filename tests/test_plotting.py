"""The lines, axes and errors of `plot`."""

import sys

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

import fastsgd as fs

RISK = fs.EmpiricalRisk([[1.0]], [0.5], "absolute_error", fit_intercept=False)


def test_plot_draws_excess_and_bound():
    run = fs.sgd(RISK, fs.Ball(1), steps=100, history=True)
    unbounded_run = fs.sgd(RISK, steps=100, history=True)
    ax = fs.plot(
        run, unbounded_run, optimum=-1, labels=["a", "b"], ax=Figure().subplots()
    )
    lines = {line.get_label(): line for line in ax.lines}
    assert list(lines) == ["a: excess", "a: bound", "b: excess"]
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), run.history["objective"] + 1)
    assert lines["a: bound"].get_xydata()[-1].tolist() == [100, run.bound]


def test_plot_uses_linear_scale_for_negative_values():
    matplotlib.use("agg")
    oracle = fs.Oracle(lambda x, rng: 1.0, 1, value=np.sum)
    ax = fs.plot(fs.sgd(oracle, steps=10, step_size=1.0, history=True))
    assert ax.get_yscale() == "linear"
    matplotlib.pyplot.close(ax.figure)


def test_plot_errors_state_remedy(monkeypatch):
    run = fs.sgd(RISK, steps=10, history=True)
    with pytest.raises(ValueError, match="history=True"):
        fs.plot(fs.sgd(RISK, steps=10))
    with pytest.raises(ValueError, match="labels"):
        fs.plot(run, run, labels="one")
    with pytest.raises(TypeError, match="keyword"):
        fs.plot(run, 0.5)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install"):
        fs.plot(run)


def make_path(*coefficients):
    return [fs.Result(np.array(x, float), 0.0, None, 0) for x in coefficients]


def get_legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_plot_path_draws_nonzero_coefficients_in_order_of_entry():
    results = make_path([9, 0, -2], [0, 0, 0], [0, 0, -1])
    ax = fs.plot_path(results, [0.1, 10, 1], labels="abc", ax=Figure().subplots())
    assert get_legend_texts(ax) == ["c", "a"]
    assert [line.get_xydata().tolist() for line in ax.lines] == [
        [[10, 0], [1, -1], [0.1, -2]],
        [[10, 0], [1, 0], [0.1, 9]],
    ]
    assert ax.get_xscale() == "log" and ax.xaxis_inverted()


def test_plot_path_limits_legend_and_names_classes():
    results = make_path(np.arange(1, 13).reshape(3, 4))
    ax = fs.plot_path(results, [1.0], ax=Figure().subplots())
    texts = get_legend_texts(ax)
    assert (len(ax.lines), len(texts)) == (12, 10)
    assert (texts[0], texts[-1]) == ("column 3, class 2", "column 2, class 0")


def test_plot_path_supports_zero_penalty_and_zero_solution():
    ax = fs.plot_path(make_path([0], [0]), [1, 0], ax=Figure().subplots())
    assert ax.get_xscale() == "symlog" and not ax.lines


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"results": make_path([1])[0]}, "is not a sequence of Results"),
        ({"results": []}, "one or more results"),
        ({"results": make_path([1], [1, 2])}, r"shapes \[\(1,\), \(2,\)\]"),
        ({"penalties": [1]}, "each of the 2 results"),
        ({"penalties": [1, -1]}, "at least 0"),
        ({"penalties": [1, np.nan]}, "penalties"),
        ({"labels": ["a", "b"]}, "labels has 2 entries"),
    ],
)
def test_plot_path_rejects_invalid_argument(arguments, message):
    defaults = {"results": make_path([1], [2]), "penalties": [2, 1]}
    with pytest.raises((TypeError, ValueError), match=message):
        fs.plot_path(**defaults | arguments)
