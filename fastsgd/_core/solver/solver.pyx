"""What all solvers share: the incumbent, the lower bound and the stopping rule.

A solver implements `start`, `iterate` and `finalize_certificate`.
"""

import numpy as np

from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, fabs, isfinite, sqrt

from fastsgd._core.arrays cimport clamp, compute_dot, copy_array
from fastsgd._core.layout cimport Buffer
from fastsgd._core.loss cimport Loss, TargetRange, is_nonsmooth
from fastsgd._core.operations cimport (
    DUAL_SQUARE,
    LOSS,
    SCALAR_COUNT,
    STORED,
    TERM_SIZE,
    RiskOperation,
)
from fastsgd._core.solver.dual_projection cimport (
    DualProjection,
    find_recession_direction,
)
from fastsgd._core.solver.duality_gap cimport DualityGap
from fastsgd._core.solver.problem cimport Problem
from fastsgd._core.sources cimport Point
from fastsgd._core.vector cimport pad_size

# A gap below this fraction of the objective is beyond double precision.
MIN_CERTIFIABLE_GAP = 1e-11
# The relative difference of two objectives that rounding alone can cause.
ROUNDING_EXCESS = 1e-14
# An excess of this times dispersion / rows moves no coefficient by more than 0.0063
# standard errors, which leaves a margin below 0.01 for the error of its estimate.
cdef double STATISTICAL_EXCESS = 2e-5
# `tol` scales with at most this multiple of the gain over the null model, so that a
# weak signal is still fitted. The two limits below keep that attainable.
cdef double GAIN_MULTIPLE = 10
cdef double MIN_RELATIVE_SCALE = 1e-3
cdef double MIN_RELATIVE_GAP = 1e-13
# `certify` overstates the excess of its point by at most this fraction.
cdef double REFERENCE_GAP_FRACTION = 0.05
# Progress is a gap that falls to this fraction, or a tenth of the tolerance gained.
cdef double GAP_PROGRESS = 0.7
# At the end, the costliest bound is tried if it can reach this fraction of the gap.
cdef double FINAL_GAP_FRACTION = 0.1
# Projecting unpenalised coefficients disturbs the others less as the solver converges.
# Beyond this many, further iterations cost less than projecting them all; a heuristic.
cdef Py_ssize_t MAX_EARLY_PROJECTED_UNKNOWNS = 200


cdef class Solver:
    """Improves a feasible point and a lower bound on the optimum.

    `tol` decides convergence. If `effective_rows` is not 0, the coefficients must also
    be accurate relative to the standard errors of that many rows. With `polish`, the
    run continues to rounding error. The "excess" is the suboptimality F - F*.
    """

    def __init__(self, Problem problem, double tol, double effective_rows, bint polish):
        self.problem, self.penalty = problem, problem.penalty
        self.tol, self.effective_rows, self.polish = tol, effective_rows, polish
        self.duality_gap = DualityGap(problem)
        self.certify_tolerance_factor, self.buffers = 1.0, []
        self.gap_fraction, self.max_loss_gap, self.upcoming = 1.0, INFINITY, ()
        self.incumbent = self.allocate(
            problem.get_iterate_size() + problem.get_sums_size()
        )
        self.bound_source.point = self.allocate(problem.parameter_count)
        self.dual_sums = self.incumbent + problem.get_iterate_size()

    cdef double* allocate(self, Py_ssize_t size) except NULL:
        cdef Buffer buffer = Buffer(size)
        self.buffers.append(buffer)
        return buffer.start

    cdef double* allocate_rows(self) except NULL:
        cdef Buffer buffer = self.problem.executor.allocate_rows(self.problem.n_scores)
        self.buffers.append(buffer)
        return buffer.start

    cdef load_point(self, double* point, coefficients, intercept):
        """Write the user's coefficients and intercept as a point."""
        cdef Problem problem = self.problem
        cdef Buffer packed = problem.layout.pack(coefficients)
        cdef double* intercepts = point + packed.size
        cdef Py_ssize_t c
        copy_array(point, packed.start, packed.size)
        for c in range(problem.n_scores):
            intercepts[c] = intercept if problem.n_scores == 1 else intercept[c]
            intercepts[c] += problem.compute_intercept_shift(point, c)

    cdef const double* get_incumbent_scores(self) noexcept:
        """Return NULL unless they are stored."""
        return NULL

    cdef tuple export_point(self, const double* point):
        """Return the coefficients and the intercept for the user's data."""
        cdef Problem problem = self.problem
        cdef Buffer out = Buffer(problem.coefficient_count)
        cdef Py_ssize_t c
        copy_array(out.start, point, out.size)
        intercept = [
            point[out.size + c] - problem.compute_intercept_shift(point, c)
            for c in range(problem.n_scores)
        ]
        coefficients = np.ascontiguousarray(problem.layout.view(out.array()))
        return coefficients, np.array(intercept) if len(intercept) > 1 else intercept[0]

    def get_primal(self):
        return self.export_point(self.incumbent)

    @property
    def multiplier(self):
        """The constraint's multiplier for the last dual point."""
        return self.duality_gap.dual.multiplier

    def get_dual(self):
        """Return the u of local rows, and the constraint's multiplier."""
        cdef Problem problem = self.problem
        cdef Buffer duals = Buffer(pad_size(problem.n_rows) * problem.n_scores)
        self.finalize_certificate()
        copy_array(duals.start, self.duals, duals.size)
        return duals, self.multiplier

    def get_bound_source(self):
        """Return the fields of `bound_source`, with its point as for `get_primal`."""
        cdef BoundSource* source = &self.bound_source
        x, intercept = self.export_point(source.point)
        return source.bound, source.loss_gap, source.dual_error, x, intercept

    def get_negative_gradient(self):
        """Return v = -Σ p·u·x for the last dual point."""
        cdef Buffer v = Buffer(self.problem.coefficient_count)
        copy_array(v.start, self.dual_sums + SCALAR_COUNT, v.size)
        return self.problem.layout.view(v.array())

    def estimate_objective_error(self, coefficients):
        """Return how far F at these nearby coefficients may be from `objective`."""
        cdef Problem problem = self.problem
        cdef Buffer packed = problem.layout.pack(coefficients)
        cdef double size = self.duality_gap.compute_score_size(self.incumbent)
        cdef double error = 0.0, shift, change
        cdef Py_ssize_t j
        for j in range(packed.size):
            shift = fabs(problem.get_shift(j))
            size += shift * fabs(self.incumbent[j])
            change = fabs(packed.start[j] - self.incumbent[j])
            error += (self.duality_gap.scales[j] + shift) * change
        size *= not problem.is_extended
        error += DBL_EPSILON * (size + fabs(problem.target_shift))
        return error * (self.dual_rms + error)

    def compute_objective(self, coefficients, intercept):
        """Return F in double-double arithmetic, with the targets unclipped."""
        cdef Problem problem = self.problem
        cdef Py_ssize_t k = problem.n_scores
        cdef Buffer point = problem.layout.pack(coefficients, pad_size(k))
        cdef double[SCALAR_COUNT] sums
        cdef RiskOperation risk = problem.make_risk_operation()
        point.array()[problem.coefficient_count:][:k] = intercept - problem.target_shift
        risk.point = problem.split_parameters(point.start)
        risk.header.shift, risk.header.is_extended = NULL, True
        risk.header.target_range = TargetRange(-INFINITY, INFINITY)
        problem.evaluate_risk(&risk, sums)
        return sums[LOSS] + self.penalty.compute_value(point.start)

    def set_penalty(self, double l2, double l1, recession):
        """Start on another penalty, from the current state.

        `recession` is a known recession direction of the coefficients, or None.
        """
        self.known_recession = None
        if recession is not None:
            self.known_recession = self.problem.layout.pack(
                recession, pad_size(self.problem.n_scores)
            )
        self.penalty.l2, self.penalty.l1 = l2, l1
        self.objective = self.progress_objective = self.progress_gap = INFINITY
        self.lower_bound = self.bound_source.bound = 0.0  # No loss is negative.
        self.iterations = self.progress_iteration = 0
        self.finished, self.recession, self.tail_start = False, None, None

    def set_reference_objective(self, double objective):
        """Solve only as far as a tight gap for a point of this objective needs."""
        self.reference_objective = objective

    cpdef double get_gap(self) noexcept:
        return max(self.objective - self.lower_bound, 4 * DBL_EPSILON * self.objective)

    cpdef double get_allowed_gap(self, double objective) noexcept:
        """Return the gap that `tol` allows at this objective."""
        cdef double null_loss = self.problem.null_loss
        cdef double floor = max(MIN_RELATIVE_SCALE, MIN_RELATIVE_GAP / self.tol)
        if objective <= self.problem.zero_loss + ROUNDING_EXCESS * null_loss:
            return objective
        cdef double scale = GAIN_MULTIPLE * fabs(null_loss - objective)
        return self.tol * clamp(scale, min(floor, 1.0) * objective, objective)

    cpdef double get_gap_tolerance(self) noexcept:
        """Return the gap at which to stop."""
        cdef double allowed = self.gap_fraction * self.get_allowed_gap(self.objective)
        if not isfinite(self.objective):
            return 0.0
        if self.reference_objective:
            return max(
                REFERENCE_GAP_FRACTION * (self.reference_objective - self.objective),
                MIN_RELATIVE_SCALE * allowed * self.certify_tolerance_factor,
            )
        # A squared loss is still far above its rounding when it counts as an exact fit.
        if (
            self.problem.loss.conjugate_curvature
            and not self.is_exact_fit()
            and self.objective < ROUNDING_EXCESS * self.problem.null_loss
        ):
            return self.tol * self.objective
        if self.can_estimate_excess():
            return allowed
        return min(
            allowed,
            max(self.get_excess_tolerance(), MIN_CERTIFIABLE_GAP * self.objective),
        )

    cdef double get_certificate_tolerance(self) noexcept:
        return min(self.get_allowed_gap(self.objective), self.get_gap_tolerance())

    cdef bint is_exact_fit(self) noexcept:
        """Return whether even a squared loss is no more than its rounding error."""
        return (
            self.objective
            <= self.problem.zero_loss + ROUNDING_EXCESS**2 * self.problem.null_loss
        )

    cdef bint can_estimate_excess(self) noexcept:
        """Return whether the solver has a tighter estimate of F - F* than the gap."""
        return False

    cdef double get_excess_tolerance(self) noexcept:
        """Return the excess over the optimum that `tol="auto"` allows."""
        cdef const Loss* loss = &self.problem.loss
        cdef double dispersion = min(1.0, 2 * self.objective)
        cdef double rounding = ROUNDING_EXCESS * self.objective
        if self.is_exact_fit():
            return INFINITY
        if self.polish:
            return rounding
        if not self.effective_rows or is_nonsmooth(loss):
            return INFINITY
        if loss.is_piecewise:
            dispersion = loss.conjugate_curvature * self.dual_rms * self.dual_rms
        return max(rounding, STATISTICAL_EXCESS * dispersion / self.effective_rows)

    cdef double get_progress_tolerance(self) noexcept:
        return min(self.get_gap_tolerance(), self.get_excess_tolerance())

    cdef bint has_converged(self) noexcept:
        return self.get_gap() <= self.get_certificate_tolerance()

    cdef bint update_incumbent(self, const double* point, const double* sums) except -1:
        """Keep the point if it is feasible and the best so far, rounding aside."""
        cdef Py_ssize_t size = self.problem.parameter_count
        cdef double value = sums[LOSS] + self.penalty.compute_value(point)
        cdef double rounding = min(
            4 * DBL_EPSILON * sums[TERM_SIZE],
            100 * MIN_CERTIFIABLE_GAP * min(value, self.objective),
        )
        if not value <= self.objective * (1 + ROUNDING_EXCESS) + rounding:
            return False
        if not (
            self.penalty.contains(point) and isfinite(compute_dot(point, point, size))
        ):
            return False
        self.objective, self.dual_rms = value, sqrt(sums[DUAL_SQUARE])
        copy_array(self.incumbent, point, size)
        return True

    cdef bint has_stalled(self, Py_ssize_t max_stalled_iterations) noexcept:
        cdef double gap = self.get_gap()
        cdef double tolerance = self.get_progress_tolerance()
        if (
            gap < GAP_PROGRESS * self.progress_gap
            or self.progress_objective - self.objective
            > max(0.1 * tolerance, MIN_RELATIVE_GAP * self.objective)
        ):
            self.progress_iteration, self.progress_gap = self.iterations, gap
            self.progress_objective = self.objective
        return self.iterations - self.progress_iteration > max_stalled_iterations

    cdef double certify_dual(
        self,
        RiskOperation* risk,
        const double* point,
        const double* optimum,
        double multiplier,
    ) except? -1:
        """Raise the lower bound with the dual point that `risk` has just summed.

        The sums are in `dual_sums`, and `scores` belong to `point`. `optimum` and
        `multiplier` are the solver's estimates. Returns the duality gap at `point`.
        If `risk` is NULL, the dual point is not stored, and no pass can correct it.
        """
        cdef DualityGap duality_gap = self.duality_gap
        cdef double tolerance = self.get_certificate_tolerance()
        if risk:
            risk.point = risk.point_low = Point(NULL, NULL)
            risk.dual_source, risk.scores, risk.scores_out = STORED, self.scores, NULL
            duality_gap.satisfy_intercept_constraint(risk, self.dual_sums)
        cdef double gap = self.record_gap(
            duality_gap.bound_directly(
                risk, self.dual_sums, point, optimum, multiplier, tolerance
            )
        )
        # A projection removes only the penalty's part of the gap.
        if not self.get_gap() <= tolerance and duality_gap.dual.loss_gap < 0.5 * gap:
            duality_gap.plan_projection(tolerance, 0.0)
        return gap

    cdef void record_bound(self, double bound) noexcept:
        cdef DualityGap duality_gap = self.duality_gap
        cdef BoundSource* source = &self.bound_source
        self.lower_bound = max(self.lower_bound, bound)
        if bound > source.bound:
            source.bound, source.loss_gap = bound, duality_gap.loss_gap
            source.dual_error = duality_gap.dual_error
            source.factor = duality_gap.derivative_factor
            copy_array(
                source.point, duality_gap.dual.point, self.problem.parameter_count
            )

    cdef double record_gap(self, double gap) noexcept:
        """Raise the lower bound with a gap at the last dual point's `point`."""
        cdef double value = self.duality_gap.dual.value
        # Far from the incumbent, the terms are too large for their sum to be accurate.
        if not (isfinite(gap) and value <= 10 * self.objective):
            return INFINITY
        self.record_bound(value - gap)
        return gap

    cdef bint certify_extended(self, bint is_final) except -1:
        """Try the costliest bound on the last dual point, and return whether it ran."""
        cdef DualityGap duality_gap = self.duality_gap
        cdef double tolerance = self.get_certificate_tolerance(), gap = self.get_gap()
        cdef double rounding = ROUNDING_EXCESS * self.objective
        if (
            self.has_converged()
            or gap <= MIN_CERTIFIABLE_GAP * self.objective and tolerance < rounding
        ):
            return False
        tolerance = max(
            tolerance, FINAL_GAP_FRACTION * gap if is_final else 10 * rounding
        )
        if not duality_gap.may_project_to(tolerance):
            return False
        cdef DualProjection projection = duality_gap.projection
        cdef Py_ssize_t count = projection.count
        self.record_bound(duality_gap.bound_by_extended_gram(tolerance))
        if self.get_gap() > tolerance > projection.distance * self.objective:
            # The projection has disturbed coordinates that it should have included.
            duality_gap.plan_projection(tolerance, projection.distance)
            if projection.count > count and (
                is_final
                or self.penalty.min_weight > 0.0
                or projection.count <= MAX_EARLY_PROJECTED_UNKNOWNS
            ):
                self.record_bound(duality_gap.bound_by_extended_gram(tolerance))
        return True

    cdef double certify_pair(
        self, double* point, double* duals, double multiplier
    ) except? -1:
        """Evaluate a point and a dual point in one pass, and return their gap.

        If `duals` is NULL, the loss's derivatives are the dual point.
        """
        cdef Problem problem = self.problem
        cdef RiskOperation risk = problem.make_risk_operation()
        risk.point, risk.scores_out = problem.split_parameters(point), self.scores
        risk.duals, risk.needs_gradient = duals if duals else self.duals, True
        if duals:
            risk.dual_source = STORED
            self.duality_gap.balance_stored_duals(&risk)
        problem.evaluate_risk(&risk, self.dual_sums)
        self.update_incumbent(point, self.dual_sums)
        cdef double gap = self.certify_dual(&risk, point, point, multiplier)
        self.certify_extended(False)
        return gap

    def evaluate_candidate(
        self, coefficients, intercept, Buffer duals, double multiplier
    ):
        """Evaluate another solver's point, and the result of its `get_dual`."""
        cdef Buffer point = Buffer(self.problem.get_iterate_size())
        self.load_point(point.start, coefficients, intercept)
        self.certify_pair(
            point.start, NULL if duals is None else duals.start, multiplier
        )

    def recertify(self):
        """Certify the incumbent and the last dual point, after the targets changed."""
        cdef Problem problem = self.problem
        cdef RiskOperation risk = problem.make_risk_operation()
        cdef Buffer point = Buffer(problem.get_iterate_size())
        risk.point.intercept = problem.null_point.start + problem.coefficient_count
        problem.evaluate_risk(&risk, self.dual_sums)
        problem.null_loss = self.dual_sums[LOSS]
        self.objective, self.lower_bound, self.bound_source.bound = INFINITY, 0.0, 0.0
        copy_array(point.start, self.incumbent, problem.parameter_count)
        self.certify_pair(point.start, self.duals, self.duality_gap.dual.multiplier)

    def has_single_precision_dependence(self):
        """Return whether the bound assumes a dependence up to float32's rounding."""
        cdef DualProjection projection = self.duality_gap.projection
        if projection is None or self.problem.data_epsilon == DBL_EPSILON:
            return False
        return projection.has_null_component

    cdef bint may_lack_optimum(self) noexcept:
        """Return whether the loss has no minimum, and nothing else bounds w."""
        return not (self.problem.loss.is_piecewise or self.penalty.is_coercive())

    cdef search_recession(self, const double* candidate, bint is_exact):
        if self.recession is None:
            self.duality_gap.compute_score_size(candidate)  # It sets the scales.
            self.recession = find_recession_direction(
                self.problem, candidate, self.duality_gap.scales, is_exact
            )

    cdef search_tail(self):
        """Test all steps since `tail_start` together.

        A single step may raise the loss of rows that earlier steps have separated.
        """
        cdef Buffer direction = Buffer(self.problem.parameter_count)
        cdef Py_ssize_t j
        for j in range(direction.size):
            direction.start[j] = self.incumbent[j] - self.tail_start.start[j]
        if self.duality_gap.compute_score_size(direction.start) > 1.0:
            self.search_recession(direction.start, False)

    def find_recession(self):
        """Return how much each coefficient of a recession direction moves the scores.

        The objective decreases monotonically along it. Returns None if none was found.
        """
        if self.may_lack_optimum() and self.lower_bound <= 0.0:
            self.search_recession(self.incumbent, True)
        if self.tail_start is not None:
            self.search_tail()
        if self.recession is None:
            return None
        cdef Buffer sizes = Buffer(self.problem.coefficient_count)
        cdef Py_ssize_t j
        for j in range(sizes.size):
            sizes.start[j] = self.recession.start[j] * self.duality_gap.scales[j]
        return self.problem.layout.view(sizes.array())
