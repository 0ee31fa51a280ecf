from fastsgd._core.operations cimport RiskOperation
from fastsgd._core.solver.hessian cimport Hessian
from fastsgd._core.solver.line_search cimport LineSearch
from fastsgd._core.solver.newton_state cimport NewtonState
from fastsgd._core.solver.solver cimport Solver
from fastsgd._core.solver.subproblem cimport NewtonModel


cdef double INITIAL_DAMPING
cdef double FIRST_EXTRAPOLATION


cdef class Newton(Solver):
    cdef NewtonState state
    cdef LineSearch line_search
    cdef Hessian hessian
    cdef NewtonModel model
    cdef bint is_remote, has_hessian, has_failed_certificate, expects_full_step
    cdef double damping, initial_smoothing
    cdef int ridge_limited_count  # of consecutive full steps
    cdef Py_ssize_t inner_step_count  # since the multipliers were updated
    cdef double decrease, last_decrease, smallest_decrease  # as the model predicts

    cdef void accept_trial(self, const double* point) noexcept
    cdef evaluate_point(self, bint hessian_follows)
    cdef initialize_smoothing(self)
    cdef record_tail_start(self)
    cdef bint should_abort(self, double decrease) except -1
    cdef bint is_uncertifiable(self) noexcept
    cdef double compute_damping(self, double damping) noexcept
    cdef bint has_constant_hessian(self) noexcept
    cdef bint has_exact_constant_hessian(self) noexcept
    cdef bint can_estimate_excess(self) noexcept
    cdef bint has_gram_hessian(self) noexcept
    cdef prepare_hessian(self, double damping)
    cdef bint certify_gradient(self) except -1
    cdef double minimize_model(
        self, const double* base, const double* gradient, bint refine
    ) except? -1
    cdef double solve_model(self, double damping) except? -1
    cdef bint check_convergence(self, double decrease) except -1
    cdef bint is_accurate(self, double decrease) noexcept
    cdef bint loses_precision(self) except -1
    cdef bint check_certificate(self, double decrease) except -1
    cdef bint certify_solution(self, double decrease, bint is_final) except -1
    cdef RiskOperation make_correction(self) noexcept
    cdef bound_from_model(self)
    cdef bound_from_gradient(self)
    cdef bound_by_hessian(self)
    cdef search_separation(self)
    cpdef finalize_certificate(self)
    cdef tighten_approximations(self, double decrease)
    cdef update_smoothing(self, double decrease)
    cdef take_step(self, double decrease)
    cdef void update_damping(self, double length, bint is_near_rounding) noexcept
    cdef double choose_step_length(
        self, double decrease, double gain, double merit
    ) except? -1
    cdef bint can_extrapolate(self) noexcept
    cdef double get_max_step_length(self) noexcept
    cdef double search_line(self, double decrease, double max_length) except? -1
    cdef void write_step(self) noexcept
    cdef void move_point(self, double length) noexcept
    cdef restore_feasibility(self, double* trial)
    cdef double get_reuse_tolerance(self) noexcept
    cdef bint may_reuse_hessian(self, double decrease) noexcept
    cdef void update_hessian_reuse(self, double decrease, double gain) noexcept
