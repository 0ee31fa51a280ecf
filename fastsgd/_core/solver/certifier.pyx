"""Gradients and lower bounds on a whole problem, for the solutions of reduced ones."""

import numpy as np

from libc.math cimport INFINITY

from fastsgd._core.layout cimport Buffer, Layout
from fastsgd._core.operations cimport (
    GRADIENT_BATCH,
    LOSS,
    SCALAR_COUNT,
    GradientBatchOperation,
    RiskOperation,
)
from fastsgd._core.solver.problem cimport Problem
from fastsgd._core.solver.solver cimport Solver
from fastsgd._core.sources cimport Point
from fastsgd._core.vector cimport pad_size


def compute_negative_gradients(Problem problem, columns, coefficients, intercepts):
    """Return v for each point of a scalar loss, as rows, from one data pass.

    `coefficients` has a row per point, over `columns`; the others are 0.
    """
    cdef Py_ssize_t d = problem.layout.dim, count = len(intercepts)
    cdef Layout layout = Layout(d, count, problem.layout.by_feature)
    cdef Py_ssize_t size = pad_size(d * count)
    cdef Buffer points = Buffer(size + pad_size(count)), indices = Buffer(len(columns))
    cdef Buffer sums = Buffer(SCALAR_COUNT + layout.size + pad_size(count))
    cdef GradientBatchOperation batch
    intercepts = np.subtract(intercepts, problem.target_shift)
    if problem.shift:
        intercepts += coefficients @ problem.shift_buffer.array()[columns]
    is_used = coefficients.any(axis=0)
    columns, coefficients = columns[is_used], coefficients[:, is_used]
    points.array()[:d * count].reshape(d, count)[columns] = coefficients.T
    points.array()[size:size + count] = intercepts
    indices.array().view(np.int64)[:len(columns)] = columns
    problem.initialize(&batch, sizeof(batch), GRADIENT_BATCH, sums.start, sums.size)
    batch.header.coefficient_count, batch.point_count = layout.size, count
    batch.points = Point(points.start, points.start + size)
    batch.columns, batch.column_count = <long long*>indices.start, len(columns)
    problem.execute(&batch, sizeof(batch))
    gradients = layout.view(sums.array()[SCALAR_COUNT:]).reshape(count, d)
    return np.negative(gradients, order="C")


cdef class Certifier(Solver):
    """Takes no steps; `evaluate_candidate` gives it points and dual points."""

    def __init__(self, Problem problem, *stopping_rule):
        Solver.__init__(self, problem, *stopping_rule)
        self.scores, self.duals = self.allocate_rows(), self.allocate_rows()
        problem.set_target_range(-INFINITY, INFINITY)

    def evaluate_null_model(self):
        """Set the null loss, and the gradient for `get_negative_gradient`."""
        cdef Problem problem = self.problem
        cdef RiskOperation risk = problem.make_risk_operation()
        risk.point.intercept = problem.null_point.start + problem.coefficient_count
        risk.needs_gradient = True
        problem.evaluate_risk(&risk, self.dual_sums)
        problem.null_loss = self.dual_sums[LOSS]
        self.duality_gap.read_sums(
            self.dual_sums, problem.null_point.start, problem.null_point.start, 0.0
        )
