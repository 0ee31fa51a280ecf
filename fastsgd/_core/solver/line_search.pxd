cimport cython

from fastsgd._core.operations cimport SCALAR_COUNT, LineSearchOperation, Smoothing
from fastsgd._core.solver.executor cimport DataPass
from fastsgd._core.solver.problem cimport Problem


cdef enum:
    GRID_SIZE = 13  # The step lengths double from 2⁻⁹ to 8.
    UNIT_STEP_INDEX = 9


@cython.final
cdef class LineSearch:
    cdef Problem problem
    cdef LineSearchOperation operation
    # The coefficients go from `start` along `step`, unless those are NULL.
    cdef const double* start
    cdef const double* step
    cdef int grid_start, grid_stop  # The part of the grid that was evaluated.
    cdef double[GRID_SIZE][SCALAR_COUNT] grid_sums

    cdef void set_scores(
        self, const double* scores, const double* trial_scores, Smoothing smoothing
    ) noexcept
    cdef void add_grid(self, DataPass* data_pass, int start, int stop) noexcept
    cdef double interpolate_grid(self) noexcept
    cdef evaluate_derivatives(self, double length, double* sums)
    cdef double find_minimum(self, double slope, double guess) except? -1
    cdef double find_step_length(
        self, double length, double max_length, double decrease, double accuracy
    ) except? -1
