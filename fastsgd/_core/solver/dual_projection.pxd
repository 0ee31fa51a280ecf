cimport cython

from fastsgd._core.layout cimport Buffer
from fastsgd._core.solver.cholesky cimport CholeskyFactor
from fastsgd._core.solver.penalty cimport Interval, Penalty
from fastsgd._core.solver.problem cimport Problem


# A dual point's sums, at the primal `point` whose scores they used.
cdef struct DualPoint:
    const double* v  # The negated gradient, over all entries of a point.
    const double* point
    const double* optimum  # With `multiplier`, the solver's estimate of the solution.
    double multiplier
    double value, loss, loss_gap  # `value` includes the penalty.
    double dual_rms  # The root mean square of u.
    double sensitivity, rounding, chi_square


@cython.final
cdef class DualProjection:
    cdef Problem problem
    cdef Penalty penalty
    cdef Buffer memory
    cdef Py_ssize_t count
    # The intercepts, the unpenalised coefficients and the others; free before active.
    cdef Py_ssize_t* coordinates
    cdef double* thresholds  # `Penalty.write_thresholds` at the dual point's `optimum`
    cdef double* v  # The projected v, and a bound on the error of each entry.
    cdef double* errors
    cdef double* direction
    cdef double* null_component  # of the point, over the rows that G weights
    cdef bint has_null_component
    cdef double distance  # η
    cdef double null_error  # What treating null vectors as exact adds to the gap.

    cdef Interval get_interval(self, const DualPoint* dual, Py_ssize_t j) noexcept
    cdef double select_coordinates(
        self, const DualPoint* dual, const double* scales, double noise, double budget
    ) noexcept
    cdef list_columns(self)
    cdef project_coordinates(
        self,
        const DualPoint* dual,
        const double* v_low,
        CholeskyFactor factor,
        double negligible_distance,
    )
    cdef bint resolve_dependent(
        self,
        const DualPoint* dual,
        CholeskyFactor factor,
        double* hessian_weights,
        bint is_exact,
    ) except -1
    cdef bint write_class_sum(self, Py_ssize_t a, double* t) noexcept
    cdef void remove_noise(
        self, CholeskyFactor factor, double* t, Py_ssize_t stop, double noise
    ) noexcept
    cdef bint verify_direction(
        self,
        CholeskyFactor factor,
        double* hessian_weights,
        bint is_exact,
        double noise,
    ) except -1
    cdef refine_direction(
        self, CholeskyFactor factor, double* hessian_weights, double noise
    )


cdef clear_separated_duals(Problem problem, double* direction, double* duals)


cdef Buffer find_recession_direction(
    Problem problem, const double* candidate, const double* scales, bint is_exact
)
