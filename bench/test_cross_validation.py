"""Time of the CV estimators, against scikit-learn's on the same folds and penalties."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pytest
from datasets import Dataset, generate_classification
from harness import Comparison, Report
from path_tasks import OTHER_DESIGNS, TALL, TEXT, WIDE
from scipy import sparse
from sklearn.linear_model import LassoCV, LogisticRegressionCV
from sklearn.model_selection import StratifiedKFold
from solver_baselines import MAX_ITER, Baseline
from tasks import ACCURACY, Task
from tolerance_search import select_baselines

import fastsgd as fs

pytestmark = pytest.mark.filterwarnings("ignore", "default:Baseline failed")

FOLD_COUNT = 5
ALPHAS = np.geomspace(1e-1, 1e-6, 20)
SEARCH_OPTIONS = {"cv": StratifiedKFold(FOLD_COUNT), "scoring": "neg_log_loss"}
TIMEOUT_SECONDS = 10.0
SPARSE_GENERATORS = {
    "random": partial(generate_classification, 20_000, 5_000, 2, 30),
    "text": lambda: TEXT.generate_task("binary").data,
}
LASSO_DESIGNS = {
    "tall": TALL,
    "wide": replace(WIDE, column_count=5_000),
    "text": replace(TEXT, row_count=10_000, column_count=10_000),
    "small": OTHER_DESIGNS["small"],
}


@dataclass(frozen=True)
class LogisticSearch:
    """Ridge logistic regression for each of ALPHAS, on folds of equal size."""

    data: Dataset

    @property
    def label(self) -> str:
        return self.data.name

    @cached_property
    def fold_tasks(self) -> list[Task]:
        splits = SEARCH_OPTIONS["cv"].split(self.data.X, self.data.y)
        return [Task(self.data, "log_loss").select_rows(train) for train, _ in splits]

    def compute_objective(self, w: np.ndarray, intercepts: np.ndarray) -> np.ndarray:
        """Evaluate the model of each fold and alpha."""
        return np.array(
            [
                replace(task, l2=alpha).compute_objective(w[i, j], intercepts[i, j])
                for i, task in enumerate(self.fold_tasks)
                for j, alpha in enumerate(ALPHAS)
            ]
        )

    def compute_optima(self) -> np.ndarray:
        risks = [task.make_risk() for task in self.fold_tasks]
        paths = [fs.path(risk, l2=ALPHAS, tol=1e-7) for risk in risks]
        return np.array([result.objective for path in paths for result in path])

    def fit_sklearn(self, tol: float, solver: str) -> tuple[np.ndarray, np.ndarray]:
        model = LogisticRegressionCV(
            Cs=1 / (ALPHAS * len(self.fold_tasks[0].data.y)),
            l1_ratios=[0],
            solver=solver,
            tol=tol,
            max_iter=MAX_ITER,
            use_legacy_attributes=False,
            **SEARCH_OPTIONS,
        )
        paths = model.fit(self.data.X, self.data.y).coefs_paths_[:, 0, :, 0]
        return paths[..., :-1], paths[..., -1]


def report_logistic_search(
    data: Dataset, comparison: Comparison, report: Report
) -> None:
    # One C is the same alpha on every fold only if their sizes are equal.
    row_count = len(data.y) // FOLD_COUNT * FOLD_COUNT
    search = LogisticSearch(replace(data, X=data.X[:row_count], y=data.y[:row_count]))
    optima = search.compute_optima()
    baselines = {
        solver: Baseline(partial(LogisticSearch.fit_sklearn, solver=solver), 1e-4)
        for solver in ("newton-cg", "lbfgs")
    }
    (solver, tol), *_ = select_baselines(
        search, baselines, (1 + ACCURACY) * optima, TIMEOUT_SECONDS
    ).items()
    model = fs.SGDClassifierCV(
        "log_loss", alphas=ALPHAS, tol=ACCURACY, **SEARCH_OPTIONS
    )
    fastsgd_timer, tuned_timer, default_timer = comparison(
        {
            "fastsgd": partial(model.fit, search.data.X, search.data.y),
            "tuned": partial(search.fit_sklearn, tol, solver),
            "default": partial(search.fit_sklearn, 1e-4, "lbfgs"),
        },
        rounds=3,
        warm_up={},
    ).values()
    default_excess = search.compute_objective(*default_timer.result) / optima - 1
    report.add_cells(
        "Against `LogisticRegressionCV`, within 1e-4 on every fit and at its defaults",
        data.name,
        {
            "fastsgd, ms": 1e3 * fastsgd_timer.min_seconds,
            "Solver (tol)": f"{solver} ({tol:.0e})",
            "Ratio": tuned_timer.min_seconds / fastsgd_timer.min_seconds,
            "Ratio, defaults": default_timer.min_seconds / fastsgd_timer.min_seconds,
            "Largest excess, defaults": f"{default_excess.max():.1e}",
        },
    )


@pytest.mark.benchmark(group="logistic cross-validation")
@pytest.mark.parametrize("name", SPARSE_GENERATORS)
def test_classifier_cv_time_to_accuracy(
    name: str, comparison: Comparison, report: Report
) -> None:
    report_logistic_search(SPARSE_GENERATORS[name](), comparison, report)


@pytest.mark.benchmark(group="logistic cross-validation")
def test_classifier_cv_time_on_sparse_dataset(
    dataset: Dataset, comparison: Comparison, report: Report
) -> None:
    if not sparse.issparse(dataset.X) or dataset.task_type != "binary":
        pytest.skip("runs on sparse data with two classes")
    report_logistic_search(dataset, comparison, report)


@pytest.mark.benchmark(group="lasso cross-validation")
@pytest.mark.parametrize("name", LASSO_DESIGNS)
def test_regressor_cv_lasso_time(
    name: str, comparison: Comparison, report: Report
) -> None:
    """LassoCV keeps its default tol, since it does not return the folds' models."""
    task = LASSO_DESIGNS[name].generate_task("regression")
    models = {
        "fastsgd": fs.SGDRegressorCV(penalty="l1", alphas=task.penalties, tol=ACCURACY),
        "sklearn": LassoCV(alphas=task.penalties),
    }
    fastsgd_timer, sklearn_timer = comparison(
        {
            key: partial(model.fit, task.data.X, task.data.y)
            for key, model in models.items()
        },
        rounds=3,
        warm_up={},
    ).values()
    held_out_error = -2 * models["fastsgd"].best_score_
    assert held_out_error == pytest.approx(
        models["sklearn"].mse_path_.mean(axis=1).min(), rel=0.01
    )
    report.add_cells(
        "Against `LassoCV`, 100 penalties × 5 folds",
        task.label,
        {
            "fastsgd, ms": 1e3 * fastsgd_timer.min_seconds,
            "Ratio": sklearn_timer.min_seconds / fastsgd_timer.min_seconds,
        },
    )
