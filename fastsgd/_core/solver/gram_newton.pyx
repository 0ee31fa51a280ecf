"""Least squares from its Gram matrix alone, for a sequence of penalties.

With the gradient g and the loss at one point, those at a distance d are g + H·d and
loss + (g + H·d/2)·d. So a fit and its certificate need no data pass, unless the
rounding of H hides the answer.

Friedman, Hastie and Tibshirani, "Regularization paths for generalized linear models via
coordinate descent", Journal of Statistical Software 33(1), 2010, section 2.2.
"""

from libc.float cimport DBL_EPSILON
from libc.math cimport fabs, sqrt

from fastsgd._core.arrays cimport clear_array, copy_array
from fastsgd._core.operations cimport (
    CHI_SQUARE,
    DUAL_POSITIVE,
    DUAL_SQUARE,
    LOSS,
    SCALAR_COUNT,
    TERM_SIZE,
)
from fastsgd._core.solver.detached_newton cimport DetachedNewton
from fastsgd._core.solver.hessian cimport DenseHessian

# The relative error that a reported objective may have.
cdef double MAX_LOSS_ERROR = 1e-10
# An inexact model is solved again from its solution; an exact one needs two at most.
cdef int MAX_SOLVES = 12


cdef class GramNewton(DetachedNewton):
    """Its Hessian must be dense, and from all rows."""

    cdef double term_size  # Bounds the terms of a residual, as a root mean square.

    cdef bint solve_detached(self) except -1:
        cdef double noise = self.duality_gap.noise, gap, previous_gap = self.objective
        cdef int _
        self.prepare_hessian(0.0)
        if not self.has_point:
            self.move_to(self.state.point)
        self.update_incumbent(self.point, self.sums)
        for _ in range(MAX_SOLVES):
            self.model.objective = self.objective
            self.model.gap_tolerance = min(
                self.get_certificate_tolerance(), self.get_excess_tolerance()
            )
            self.model.minimize(self.point, self.sums + SCALAR_COUNT, 0.0, False)
            self.move_to(self.model.solution)
            if not (
                4 * DBL_EPSILON * self.term_size**2 <= MAX_LOSS_ERROR * self.sums[LOSS]
            ):
                return False
            self.duality_gap.noise *= 1.0 + self.term_size / self.sums[DUAL_POSITIVE]
            try:
                self.certify_point(self.point, self.sums)
            finally:
                self.duality_gap.noise = noise
            gap = self.get_gap()
            if self.has_converged() and gap <= self.get_excess_tolerance():
                return True
            if not gap < 0.5 * previous_gap:
                return False
            previous_gap = gap
            self.tighten_approximations(0.0)
        return False

    cdef void move_to(self, const double* point) noexcept:
        """Set `point` and its `sums`, from those of the state."""
        cdef const double* matrix = (<DenseHessian>self.hessian).matrix.start
        cdef const double* origin = self.state.point
        cdef const double* origin_gradient = self.state.sums + SCALAR_COUNT
        cdef double* gradient = self.sums + SCALAR_COUNT
        cdef Py_ssize_t j, size = self.problem.parameter_count
        cdef double loss = self.state.sums[LOSS], step
        self.has_point, self.term_size = True, sqrt(2 * loss)
        copy_array(self.point, point, size)
        copy_array(gradient, origin_gradient, size)
        for j in range(size):
            step = point[j] - origin[j]
            if step:
                self.problem.kernels.add_multiple(
                    gradient, step, matrix + j * size, 0, size
                )
                self.term_size += fabs(step) * self.duality_gap.scales[j]
        for j in range(size):
            loss += 0.5 * (gradient[j] + origin_gradient[j]) * (point[j] - origin[j])
        clear_array(self.sums, SCALAR_COUNT)
        self.sums[LOSS] = loss
        self.sums[DUAL_SQUARE] = self.sums[CHI_SQUARE] = 2 * loss
        # Subtracting its mean balances u, which this value accounts for.
        self.sums[DUAL_POSITIVE] = sqrt(2 * loss)
        self.sums[TERM_SIZE] = self.term_size**2 * self.duality_gap.noise / DBL_EPSILON
