from fastsgd._core.layout cimport Buffer
from fastsgd._core.operations cimport RiskOperation
from fastsgd._core.solver.duality_gap cimport DualityGap
from fastsgd._core.solver.penalty cimport Penalty
from fastsgd._core.solver.problem cimport Problem


cdef double MIN_CERTIFIABLE_GAP
cdef double ROUNDING_EXCESS


# A lower bound, and how far its dual point may be from the derivatives at `point`.
cdef struct BoundSource:
    double bound, loss_gap, dual_error
    double factor  # If the dual point is a multiple of them; else 0.
    double* point


cdef class Solver:
    cdef Problem problem
    cdef Penalty penalty
    cdef DualityGap duality_gap
    cdef double tol, effective_rows
    cdef bint polish
    cdef double reference_objective  # of the point that `certify` was given, or 0
    cdef double certify_tolerance_factor  # Below 1 where accuracy is cheap.
    cdef double* incumbent
    cdef readonly double objective
    cdef double dual_rms  # The root mean square of u at the incumbent.
    cdef public double lower_bound
    cdef BoundSource bound_source
    cdef public double gap_fraction  # Of the allowed gap, at which to stop.
    cdef public double max_loss_gap  # What that source should have at most.
    cdef readonly Py_ssize_t iterations
    cdef readonly bint finished
    cdef Buffer recession  # A direction in which the objective decreases monotonically.
    cdef Buffer known_recession  # One that was given at the start.
    cdef Buffer tail_start  # The first point with a negligible predicted decrease.
    cdef double* scores
    cdef double* duals
    cdef double* dual_sums
    cdef list buffers
    cdef public object upcoming  # The (l2, l1) that will follow, to solve ahead.
    # When the objective or the gap last improved, and to what.
    cdef Py_ssize_t progress_iteration
    cdef double progress_objective, progress_gap

    cdef double* allocate(self, Py_ssize_t size) except NULL
    cdef double* allocate_rows(self) except NULL
    cdef load_point(self, double* point, coefficients, intercept)
    cdef const double* get_incumbent_scores(self) noexcept
    cdef tuple export_point(self, const double* point)
    cpdef double get_gap(self) noexcept
    cpdef double get_allowed_gap(self, double objective) noexcept
    cpdef double get_gap_tolerance(self) noexcept
    cdef double get_certificate_tolerance(self) noexcept
    cdef bint is_exact_fit(self) noexcept
    cdef bint can_estimate_excess(self) noexcept
    cdef double get_excess_tolerance(self) noexcept
    cdef double get_progress_tolerance(self) noexcept
    cdef bint has_converged(self) noexcept
    cdef bint update_incumbent(self, const double* point, const double* sums) except -1
    cdef bint has_stalled(self, Py_ssize_t max_stalled_iterations) noexcept
    cdef double certify_dual(
        self,
        RiskOperation* risk,
        const double* point,
        const double* optimum,
        double multiplier,
    ) except? -1
    cdef void record_bound(self, double bound) noexcept
    cdef double record_gap(self, double gap) noexcept
    cdef bint certify_extended(self, bint is_final) except -1
    cdef double certify_pair(
        self, double* point, double* duals, double multiplier
    ) except? -1
    cdef bint may_lack_optimum(self) noexcept
    cdef search_tail(self)
    cdef search_recession(self, const double* candidate, bint is_exact)
