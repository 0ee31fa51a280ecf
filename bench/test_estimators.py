"""Time and model quality of the estimators, compared with scikit-learn's."""

import numpy as np
import pytest
from datasets import Dataset, generate_classification
from harness import Comparison, Report
from scipy import sparse
from sklearn import linear_model
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, StratifiedKFold

import fastsgd as fs

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning",
    "ignore::fastsgd.ConvergenceWarning",  # The table shows the gap.
    "ignore::FutureWarning",
)

ALPHA = 1e-4  # The default of both libraries.
CALL_COUNT = 200


def compute_objective(model, data: Dataset) -> float:
    """Return the default objective of either library's model, in NumPy."""
    scores = data.X @ np.atleast_2d(model.coef_).T + model.intercept_
    if hasattr(model, "classes_"):
        signs = np.where(data.y[:, None] == model.classes_[-scores.shape[1] :], 1, -1)
        losses = np.maximum(0, 1 - signs * scores)
    else:
        losses = (scores - data.y[:, None]) ** 2 / 2
    return float(losses.mean(axis=0).sum() + ALPHA / 2 * np.sum(model.coef_**2))


@pytest.mark.benchmark(group="default fit")
def test_estimator_default_fit_time(
    dataset: Dataset, comparison: Comparison, report: Report
) -> None:
    X, y = dataset.X, dataset.y
    is_classification = dataset.task_type in ("binary", "multiclass")
    name = "SGDClassifier" if is_classification else "SGDRegressor"
    loss = "hinge" if is_classification else "squared_error"
    targets = [y == k for k in range(dataset.n_classes)] if dataset.n_classes else [y]
    timers = comparison(
        {
            "fastsgd": lambda: getattr(fs, name)().fit(X, y),
            "minimize": lambda: [
                fs.minimize(fs.EmpiricalRisk(X, target, loss, l2=ALPHA))
                for target in targets
            ],
            "sklearn": lambda: getattr(linear_model, name)(random_state=0).fit(X, y),
        },
        rounds=1 if dataset.n_classes else 7,
        warm_up={"import": lambda: fs.SGDClassifier().fit([[0], [1]], [0, 1])},
    )
    fastsgd_timer, minimize_timer, sklearn_timer = timers.values()
    objective_ratio = compute_objective(
        sklearn_timer.result, dataset
    ) / compute_objective(fastsgd_timer.result, dataset)
    assert objective_ratio > 1 - 1e-4
    times = {
        "ms": 1e3 * fastsgd_timer.min_seconds,
        "scikit-learn, ms": 1e3 * sklearn_timer.min_seconds,
    }
    report.add_cells(
        "A default fit",
        dataset.name,
        times
        | {
            "Speed-up": sklearn_timer.min_seconds / fastsgd_timer.min_seconds,
            "Time / `minimize`": fastsgd_timer.min_seconds / minimize_timer.min_seconds,
            "Objective, scikit-learn / fastsgd": min(objective_ratio, 1e6),
            "Relative gap × 1e6": max(
                0.01, 1e6 * fastsgd_timer.result.gap_ / fastsgd_timer.result.objective_
            ),
        },
    )


@pytest.mark.benchmark(group="one-vs-rest")
@pytest.mark.parametrize(
    "shape",
    [(50_000, 50, 10), (20_000, 784, 10), (50_000, 100, 32), (50_000, 20_000, 20, 50)],
    ids=str,
)
def test_classifier_one_vs_rest_time(
    shape: tuple[int, ...], comparison: Comparison, report: Report
) -> None:
    data = generate_classification(*shape)
    options = {"learning_rate": "optimal", "max_iter": 10, "tol": None}

    def fit(library, rows=slice(None)):
        X, y = (data.X, data.y) if rows.stop is None else (data.X[rows], data.y[rows])
        return library.SGDClassifier(**options, random_state=0).fit(X, y)

    fastsgd_timer, sklearn_timer = comparison(
        {"fastsgd": lambda: fit(fs), "sklearn": lambda: fit(linear_model)},
        rounds=3,
        warm_up={"import": lambda: fit(fs, slice(1000))},
    ).values()
    objective_ratio = compute_objective(sklearn_timer.result, data) / compute_objective(
        fastsgd_timer.result, data
    )
    report.add_cells(
        "One-vs-rest, 10 epochs",
        data.name,
        {
            "ms": 1e3 * fastsgd_timer.min_seconds,
            "Speed-up": sklearn_timer.min_seconds / fastsgd_timer.min_seconds,
            "Objective, scikit-learn / fastsgd": objective_ratio,
        },
    )


@pytest.mark.benchmark(group="cross-validation")
@pytest.mark.parametrize("shape", [(20_000, 50, 2), (20_000, 5_000, 2, 30)], ids=str)
def test_classifier_cv_search_time(
    shape: tuple[int, ...], comparison: Comparison, report: Report
) -> None:
    train, test = generate_classification(shape[0] * 4 // 3 + 1, *shape[1:]).split(
        0, shape[0]
    )
    X, y, alphas = train.X, train.y, np.geomspace(1e-6, 1e-1, 20)
    search_options = {"cv": StratifiedKFold(5), "scoring": "neg_log_loss"}
    Cs = 1 / (alphas[::-1] * 0.8 * len(y))  # The same penalties on each fold.
    solvers = ["lbfgs", "newton-cg", "liblinear"]
    solvers += [] if sparse.issparse(X) else ["newton-cholesky"]
    models = {
        "fastsgd": fs.SGDClassifierCV(
            "log_loss", alphas=alphas, tol=1e-4, **search_options
        ),
        "`GridSearchCV`": GridSearchCV(
            linear_model.SGDClassifier("log_loss", random_state=0),
            {"alpha": alphas},
            **search_options,
        ),
    } | {
        f"`LogisticRegressionCV`, {solver}": linear_model.LogisticRegressionCV(
            Cs=Cs, solver=solver, **search_options
        )
        for solver in solvers
    }
    timers = comparison(
        {name: lambda model=model: model.fit(X, y) for name, model in models.items()},
        rounds=3,
        warm_up={"import": lambda: fs.SGDClassifierCV().fit(X[:50, :5], y[:50])},
    )
    storage = "CSR" if sparse.issparse(X) else "dense"
    for name, timer in timers.items():
        report.add_cells(
            f"20 penalties × 5 folds, {X.shape[0]:,} × {X.shape[1]:,} {storage}",
            name,
            {
                "ms": 1e3 * timer.min_seconds,
                "Time / fastsgd": timer.min_seconds / timers["fastsgd"].min_seconds,
                "Test log loss × 1000": 1e3
                * log_loss(test.y, timer.result.predict_proba(test.X)),
            },
            row_header="Search",
            include_mean=False,
        )


@pytest.mark.benchmark(group="estimator, one row")
@pytest.mark.parametrize("name", ["SGDClassifier", "SGDRegressor"])
@pytest.mark.parametrize(
    "methods", ["partial_fit partial_fit", "partial_fit predict", "fit predict"]
)
def test_estimator_single_row_latency(
    name: str, methods: str, comparison: Comparison, report: Report
) -> None:
    data, (fit_method, timed_method) = (
        generate_classification(CALL_COUNT, 20, 2),
        methods.split(),
    )
    rows = [(data.X[i : i + 1], data.y[i : i + 1]) for i in range(CALL_COUNT)]
    rows = [row[:1] for row in rows] if timed_method == "predict" else rows
    class_arguments = (
        [[0, 1]] if (name, fit_method) == ("SGDClassifier", "partial_fit") else []
    )

    def make_candidate(library):
        model = getattr(getattr(library, name)(), fit_method)(
            data.X, data.y, *class_arguments
        )
        call = getattr(model, timed_method)
        return lambda: [call(*row) for row in rows]

    candidates = {
        "fastsgd": make_candidate(fs),
        "sklearn": make_candidate(linear_model),
    }
    fastsgd_timer, sklearn_timer = comparison(
        candidates, rounds=10, update_count=CALL_COUNT
    ).values()
    report.add_cells(
        "One row of 20 columns",
        f"`{name}.{timed_method}`"
        + (f" after `{fit_method}`" if timed_method == "predict" else ""),
        {
            "µs": 1e6 * fastsgd_timer.min_seconds / CALL_COUNT,
            "scikit-learn, µs": 1e6 * sklearn_timer.min_seconds / CALL_COUNT,
            "Speed-up": sklearn_timer.min_seconds / fastsgd_timer.min_seconds,
        },
        row_header="Call",
        include_mean=False,
    )
