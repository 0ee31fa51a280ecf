"""Projected stochastic gradient methods for convex problems."""

from typing import TYPE_CHECKING

from fastsgd import losses, theory
from fastsgd._core.isa import show_config
from fastsgd.certified import certify, minimize, path
from fastsgd.constants import Constants
from fastsgd.constraints import Ball, Box, L1Ball, Simplex
from fastsgd.l1_grid import make_l1_grid
from fastsgd.methods import coordinate_descent, sgd, subgradient_descent
from fastsgd.oracle import Oracle
from fastsgd.planning import Plan, plan
from fastsgd.plotting import plot, plot_path
from fastsgd.result import ConvergenceWarning, DivergenceError, Result
from fastsgd.risk import EmpiricalRisk
from fastsgd.schedules import InversePower, InverseSqrt, InverseTime
from fastsgd.stream import Stream

# These import scikit-learn, so they load on first use and stay out of `import *`.
if TYPE_CHECKING:
    from fastsgd.estimators import SGDClassifier as SGDClassifier
    from fastsgd.estimators import SGDClassifierCV as SGDClassifierCV
    from fastsgd.estimators import SGDRegressor as SGDRegressor
    from fastsgd.estimators import SGDRegressorCV as SGDRegressorCV
else:

    def __getattr__(name: str) -> type:
        if name not in (
            "SGDClassifier",
            "SGDClassifierCV",
            "SGDRegressor",
            "SGDRegressorCV",
        ):
            raise AttributeError(f"module 'fastsgd' has no attribute {name!r}")
        from fastsgd import estimators

        return getattr(estimators, name)


__all__ = [
    "Ball",
    "Box",
    "Constants",
    "ConvergenceWarning",
    "DivergenceError",
    "EmpiricalRisk",
    "InversePower",
    "InverseSqrt",
    "InverseTime",
    "L1Ball",
    "Oracle",
    "Plan",
    "Result",
    "Simplex",
    "Stream",
    "certify",
    "coordinate_descent",
    "losses",
    "make_l1_grid",
    "minimize",
    "path",
    "plan",
    "plot",
    "plot_path",
    "sgd",
    "show_config",
    "subgradient_descent",
    "theory",
]
