cimport cython

from fastsgd._core.layout cimport Buffer
from fastsgd._core.sets cimport Bracket
from fastsgd._core.solver.hessian cimport Hessian
from fastsgd._core.solver.penalty cimport Penalty


cdef class Subproblem:
    cdef Penalty penalty
    cdef Py_ssize_t size  # The coefficients, and whatever follows them.
    cdef double* solution
    cdef double multiplier
    # After `solve_for_multiplier`: -normal·(d solution / d multiplier), and a typical
    # gradient.
    cdef double constraint_sensitivity, gradient_size
    cdef Buffer bracket_solutions

    cdef int solve_for_multiplier(self, double multiplier) except -1 nogil
    cdef void initialize(self, Penalty penalty, Py_ssize_t size, double* solution)
    cdef int solve(self, double accuracy) except -1 nogil
    cdef void restore_feasibility(self) noexcept nogil
    cdef void interpolate_points(
        self, const double* start, const double* end, double fraction, double* out
    ) noexcept nogil
    cdef double guess_multiplier(
        self, const Bracket* search, double excess, double min_step
    ) noexcept nogil
    cdef void blend_solutions(
        self, const Bracket* search, double above, double below
    ) noexcept nogil


cdef class DiagonalProxSolver(Subproblem):
    cdef const double* prox_input
    cdef const double* proximal_weights

    cdef int solve_for_multiplier(self, double multiplier) except -1 nogil


cdef class NewtonModel(Subproblem):
    cdef Hessian hessian
    # The fraction of its decrease that an inexact solve may omit.
    cdef double forcing_term
    cdef double objective, gap_tolerance  # For the stopping rule of an inexact solve.
    cdef bint is_ridge_dominant  # Whether the ridge limited the step, not the Hessian.
    cdef bint is_ridge_negligible  # Whether the decrease estimates the excess.

    cdef double minimize(
        self, const double* base, const double* gradient, double accuracy, bint refine
    ) except? -1
    cdef bint has_new_active_constraints(self, const double* point) noexcept
