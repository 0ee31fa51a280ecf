"""The loss and a lower bound between two solutions of a path, without reading X.

The dual objective is jointly concave in u, l1 and l2. So the interpolated dual point
has at least the interpolated bound, plus the Jensen gap of the loss's conjugate.
"""

cimport cython
from libc.string cimport memcmp

from fastsgd._core.data cimport DatasetView, get_relative_weight
from fastsgd._core.layout cimport Buffer
from fastsgd._core.loss cimport LossKind
from fastsgd._core.operations cimport (
    LOSS,
    LOSS_GAP,
    SCALAR_COUNT,
    STORED,
    RiskOperation,
)
from fastsgd._core.solver.problem cimport Problem
from fastsgd._core.solver.solver cimport BoundSource, Solver


@cython.final
cdef class RowState:
    """Scores and a dual point of local rows, with their loss and Σ p·ℓ*(u)."""

    cdef Problem problem
    cdef Buffer scores, duals
    cdef readonly double loss, conjugate

    def __init__(self, Problem problem):
        self.problem = problem
        self.scores = problem.executor.allocate_rows(1)
        self.duals = problem.executor.allocate_rows(1)

    cdef sum_terms(self):
        cdef const DatasetView* data_view = self.problem.executor.data_view
        cdef RiskOperation risk = self.problem.make_risk_operation()
        cdef double[SCALAR_COUNT] sums
        cdef double term, product = 0.0
        cdef Py_ssize_t i
        risk.scores, risk.duals = self.scores.start, self.duals.start
        risk.dual_source = STORED
        self.problem.evaluate_risk(&risk, sums)
        for i in range(self.problem.n_rows):
            term = risk.duals[i] * risk.scores[i]
            product += get_relative_weight(data_view, i) * term
        self.loss = sums[LOSS]
        self.conjugate = sums[LOSS_GAP] - sums[LOSS] + product / self.problem.n_rows

    cdef void scale_duals(self, double factor) noexcept:
        """Make Σ p·u zero in a way that the solver's bound allows for, and shrink u."""
        cdef const DatasetView* data_view = self.problem.executor.data_view
        cdef double* u = self.duals.start
        cdef double positive = 0.0, negative = 0.0, mean = 0.0, term
        cdef double positive_factor = factor, negative_factor = factor
        cdef Py_ssize_t i, n = self.problem.n_rows
        for i in range(n if self.problem.fit_intercept else 0):
            term = get_relative_weight(data_view, i) * u[i]
            positive, negative = positive + max(term, 0.0), negative + max(-term, 0.0)
        if self.problem.loss.kind == LossKind.SQUARED_ERROR:
            mean = (positive - negative) / n
        elif positive > negative:
            positive_factor *= negative / positive
        elif negative > positive:
            negative_factor *= positive / negative
        for i in range(n):
            u[i] = (u[i] - mean) * (positive_factor if u[i] > 0.0 else negative_factor)

    def interpolate_rows(self, RowState end, double fraction):
        cdef RowState middle = RowState(self.problem)
        cdef const double* scores = self.scores.start
        cdef const double* duals = self.duals.start
        cdef Py_ssize_t i
        for i in range(self.problem.n_rows):
            middle.scores.start[i] = scores[i] + fraction * (
                end.scores.start[i] - scores[i]
            )
            middle.duals.start[i] = duals[i] + fraction * (
                end.duals.start[i] - duals[i]
            )
        middle.sum_terms()
        return middle


def read_row_state(Solver solver):
    """Return the incumbent's scores, with the dual point of the solver's bound.

    Returns None unless that is a multiple of the incumbent's derivatives.
    """
    cdef Problem problem = solver.problem
    cdef const BoundSource* source = &solver.bound_source
    cdef size_t byte_count = problem.parameter_count * sizeof(double)
    cdef double[SCALAR_COUNT] sums
    if not (source.bound > 0.0 and source.factor) or problem.is_extended:
        return None
    if memcmp(source.point, solver.incumbent, byte_count):
        return None
    cdef RowState state = RowState(problem)
    cdef RiskOperation risk = problem.make_risk_operation()
    risk.scores = solver.get_incumbent_scores()
    if not risk.scores:
        problem.set_iterate(&risk, solver.incumbent)
    risk.scores_out, risk.duals = state.scores.start, state.duals.start
    risk.needs_loss = False
    problem.evaluate_risk(&risk, sums)
    state.scale_duals(source.factor)
    state.sum_terms()
    return state
