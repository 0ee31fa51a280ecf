cimport cython

from fastsgd._core.extended cimport Extended, ExtendedArray
from fastsgd._core.layout cimport Buffer
from fastsgd._core.solver.cholesky cimport CholeskyFactor
from fastsgd._core.solver.hessian cimport ExtendedMatrix
from fastsgd._core.solver.penalty cimport SeparableTerms
from fastsgd._core.solver.problem cimport Problem
from fastsgd._core.solver.subproblem cimport NewtonModel


# The bounds and the active-set status of one variable.
cdef struct Entry:
    double lower, upper
    double weight  # in the penalty
    double sign  # of a free entry, for l1
    bint is_free
    int release_count


cdef class ExtendedActiveSetSolver(NewtonModel):
    cdef Problem problem
    cdef ExtendedMatrix matrix
    cdef CholeskyFactor factor
    cdef Buffer memory
    cdef ExtendedArray base
    cdef ExtendedArray gradient, point, model_gradient, direction, sensitivity_direction
    cdef Entry* entries
    cdef Py_ssize_t* free  # The factor's rows.
    cdef double trial_multiplier  # That of the current solve.
    # Set before each solve: bounds on the gradient's rounding are
    # gradient_noise·scales, and a null vector may be wrong if the last step failed.
    cdef const double* scales
    cdef double gradient_noise
    cdef bint trusts_null_vectors

    cdef double minimize(
        self, const double* base, const double* gradient, double accuracy, bint _refine
    ) except? -1
    cdef ExtendedArray split_point(self, const double* point) noexcept nogil
    cdef void interpolate_points(
        self, const double* start, const double* end, double fraction, double* out
    ) noexcept nogil
    cdef void restore_feasibility(self) noexcept nogil
    cdef void load_gradient(self, const double* gradient, ExtendedArray out) noexcept
    cdef void load_point(self, const double* point) noexcept
    cdef void write_point(self, double* point) noexcept nogil
    cdef void set_clamped(self, Py_ssize_t i, Extended value) noexcept nogil
    cdef double get_distance(self, Py_ssize_t i, double end) noexcept nogil
    cdef SeparableTerms get_terms(self, Py_ssize_t i) noexcept nogil
    cdef double get_threshold(self, Py_ssize_t i) noexcept nogil
    cdef double compute_penalty_derivative(self, Py_ssize_t i) noexcept nogil
    cdef Extended get_step(self, Py_ssize_t i) noexcept nogil
    cdef void add_hessian_row(self, Py_ssize_t i, Extended factor) noexcept nogil
    cdef void recompute_gradient(self) noexcept nogil
    cdef double compute_decrease(self) noexcept
    cdef double compute_l1_change(self, Py_ssize_t i) noexcept nogil
    cdef int factorize(self) except -1 nogil
    cdef void add_penalty_hessian(self) noexcept nogil
    cdef Extended compute_derivative(self, Py_ssize_t i) noexcept nogil
    cdef void solve_direction(self) noexcept nogil
    cdef double get_blocking_bound(self, Py_ssize_t i, double direction) noexcept nogil
    cdef bint move_free_entries(
        self, ExtendedArray direction, double length
    ) noexcept nogil
    cdef bint take_step(self) noexcept nogil
    cdef bint move_along_null_vectors(self) noexcept nogil
    cdef double compute_set_size(self) noexcept nogil
    cdef bint release_constraints(self) noexcept nogil
    cdef double get_sign(self, Py_ssize_t i) noexcept nogil
    cdef int solve_for_multiplier(self, double multiplier) except -1 nogil
    cdef void round_point(self, const double* point, double* rounded) noexcept
    cdef void solve_sensitivity(self) noexcept nogil
    cdef double get_normal(self, Py_ssize_t a) noexcept nogil
    cdef double multiply_by_normal(self, ExtendedArray direction) noexcept nogil
    cdef void update_multiplier(self) noexcept nogil
    cdef void refine_solution(
        self, const double* gradient, double* move, double* optimum
    ) noexcept
