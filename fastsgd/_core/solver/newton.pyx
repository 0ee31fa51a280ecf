"""The proximal Newton method, with Levenberg-Marquardt damping and a line search.

    d = argmin g·d + dᵀ(H + λ·XᵀPX)d/2 + h(w + d),    w ← w + t·d

for the loss's gradient g and Hessian H, and the penalty and constraint h. H is reused
while it predicts well. A nonsmooth loss is smoothed by the method of multipliers, which
updates the multipliers and lowers the smoothing parameter between inexact solves.

Lee, Sun and Saunders, "Proximal Newton-type methods for minimizing composite
functions", SIAM Journal on Optimization 24(3), 2014.
"""

from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, isfinite, sqrt
from libc.string cimport memcmp

from fastsgd._core.arrays cimport clamp, copy_array, interpolate
from fastsgd._core.layout cimport Buffer
from fastsgd._core.loss cimport LossKind, has_linear_region, is_nonsmooth
from fastsgd._core.operations cimport (
    CORRECTED,
    DUAL_SQUARE,
    LOSS,
    LOSS_GAP,
    MAX_SCORE,
    SCALAR_COUNT,
    SMOOTHING_TERM,
    TERM_SIZE,
    MaxScoreOperation,
    RiskOperation,
    Smoothing,
)
from fastsgd._core.solver.dual_projection cimport clear_separated_duals
from fastsgd._core.solver.hessian cimport DenseHessian, HessianOperator
from fastsgd._core.solver.line_search cimport GRID_SIZE, UNIT_STEP_INDEX, LineSearch
from fastsgd._core.solver.newton_state cimport NewtonState
from fastsgd._core.solver.penalty cimport Penalty
from fastsgd._core.solver.problem cimport Problem
from fastsgd._core.solver.solver cimport MIN_CERTIFIABLE_GAP, ROUNDING_EXCESS, Solver
from fastsgd._core.solver.subproblem cimport NewtonModel


cdef enum:
    MAX_ITERATIONS = 2000
    # Iterations without progress before the run ends. Smoothing progresses in stages.
    MAX_STALLED = 8
    MAX_STALLED_EXTENDED = 20
    MAX_STALLED_SMOOTHED = 100
    # After this many, the certificate is tried periodically in any case.
    STALLED_BEFORE_CERTIFYING = 20
    CERTIFICATE_PERIOD = 5
    # Steps that the ridge limits converge too slowly; more precision removes it.
    MAX_RIDGE_LIMITED = 4
    MAX_INNER_STEPS = 15  # before the smoothing parameter is raised
    FEW_INNER_STEPS = 6  # Fewer select FAST_SMOOTHING_DECAY.
    SEPARABLE_ROWS_PER_COLUMN = 50  # Heuristic: with fewer, classes may be separable.
    MAX_CHEAP_GRID_SCORES = 2000000  # A grid on fewer costs less than a pass's latency.


# Damping is relative to a typical Hessian weight. The certificate uses MIN_DAMPING,
# which is about a rounding error. A short step raises it to MIN_RAISED_DAMPING or more.
cdef double MIN_DAMPING = 1e-13
cdef double MIN_RAISED_DAMPING = 1e-4
INITIAL_DAMPING = 0.01  # where the Hessian can be singular
cdef double MAX_DAMPING = 1e3
# A full step must gain this fraction of the predicted decrease (Armijo's condition).
cdef double SUFFICIENT_DECREASE = 0.25
# A full step that gains this multiple is on an exponential tail, and may be extended.
cdef double EXTRAPOLATION_GAIN = 1.2
cdef double MAX_STEP_LENGTH = 8.0
# The subproblem is solved to a tenth of the loss's rounding error.
cdef double SUBPROBLEM_ACCURACY = 1e-17
# Below the first fraction of the objective, a step that the certificate still rejects
# may be a recession direction. Below the second, it would have shown as one.
cdef double RECESSION_TEST_DECREASE = 1e-9
cdef double RECESSION_LIMIT_DECREASE = 1e-14
# From this relative decrease on, only separated rows still move by more than rounding.
cdef double TAIL_START_DECREASE = 1e-8
# On an exponential tail, a few times the predicted decrease remains. A run that cannot
# be certified ends at this fraction of the allowed gap.
cdef double TAIL_DECREASE = 0.01
# A relative decrease that only rounding errors of about 1e-12 in the gradient explain.
cdef double NOISE_DECREASE = 1e-24
# Above this relative size, a halved decrease counts as progress.
cdef double MIN_DECREASE = 1e-30
# A start in the set may raise a log-link score this far above the null model's.
cdef double MAX_START_SCORE = 5.0
# The remaining thresholds are heuristics that trade data passes against robustness.
# Damping falls after a full step, and rises after one below SHORT_STEP_LENGTH.
cdef double DAMPING_DECAY = 0.1
cdef double MAX_DAMPING_GROWTH = 3.0
cdef double SHORT_STEP_LENGTH = 0.3
# Below this relative decrease, a floor on damping keeps rounding errors from moving the
# point along directions without curvature.
cdef double NEAR_ROUNDING_DECREASE = 1e-12
cdef double NEAR_ROUNDING_DAMPING = 1e-9
# Factors on the smoothing parameter. A short inner solve allows the larger reduction.
cdef double FAST_SMOOTHING_DECAY = 0.4
cdef double SLOW_SMOOTHING_DECAY = 0.6
# A new penalty undoes about four reductions, so that rows can change pieces.
cdef double SMOOTHING_RESTART_GROWTH = 30
# A failed certificate tightens the forcing term, which costs Hessian products.
cdef double FORCING_TERM_DECAY = 0.3
cdef double MIN_FORCING_TERM = 1e-3
# The Hessian's sample grows if a step gains too little, or mispredicts its gain.
cdef double SAMPLE_GROWTH = 1.5
cdef double SLOW_DECREASE_RATIO = 0.3
cdef double MAX_PREDICTION_ERROR = 0.5
# A Hessian that costs more data passes than this is reused at a larger error.
cdef double EXPENSIVE_HESSIAN_PASSES = 2.5
# An extrapolated step stops short of a bound by this fraction-to-boundary rule.
cdef double BOUNDARY_FRACTION = 0.99
# A step is extrapolated if its gain exceeds this fraction of the objective, and the
# set allows the step length below, at which the search starts.
cdef double MIN_EXTRAPOLATED_GAIN = 1e-3
FIRST_EXTRAPOLATION = 1.5


cdef class Newton(Solver):
    def __init__(self, NewtonModel model, *stopping_rule):
        cdef Problem problem = model.hessian.problem
        Solver.__init__(self, problem, *stopping_rule)
        self.model, self.hessian = model, model.hessian
        self.state = NewtonState(problem, self.hessian)
        self.line_search = LineSearch(problem)
        self.line_search.start = self.state.point
        self.line_search.step = self.state.step
        self.is_remote = problem.executor.is_remote and not problem.is_extended
        self.certify_tolerance_factor = 1e-3  # One more step gains this factor.
        self.scores, self.duals = self.state.scores, self.state.trial_scores

    cdef void accept_trial(self, const double* point) noexcept:
        self.state.accept_trial(point)
        # The dual point is built and used between two trials, so it shares their array.
        self.scores, self.duals = self.state.scores, self.state.trial_scores

    cdef const double* get_incumbent_scores(self) noexcept:
        cdef size_t byte_count = self.problem.parameter_count * sizeof(double)
        if memcmp(self.state.point, self.incumbent, byte_count):
            return NULL
        return self.state.scores

    cdef evaluate_point(self, bint hessian_follows):
        self.state.evaluate_point(hessian_follows)
        self.update_incumbent(self.state.point, self.state.sums)

    def start(self, x0, intercept0):
        """Begin at the null model, or at (x0, intercept0) if that is better."""
        cdef Problem problem = self.problem
        cdef NewtonState state = self.state
        cdef double* trial = self.model.solution
        cdef bint is_smooth = not is_nonsmooth(&problem.loss)
        cdef RiskOperation risk = problem.make_risk_operation()
        copy_array(state.point, problem.null_point.start, problem.parameter_count)
        risk.point.intercept = state.point + problem.coefficient_count
        risk.scores_out, risk.needs_gradient = state.scores, True
        state.queue_risk(&risk, state.sums, x0 is None and is_smooth)
        if self.is_remote and has_linear_region(&problem.loss):
            self.hessian.prefetch_damping(&state.data_pass, state.trial_scores)
        state.execute_queue()
        self.update_incumbent(state.point, state.sums)
        problem.null_loss = state.sums[LOSS]
        problem.null_dual_square = state.sums[DUAL_SQUARE]
        state.is_feasible = self.penalty.contains(state.point)
        self.expects_full_step = True
        if x0 is not None:
            self.load_point(trial, x0, intercept0)
            state.evaluate_trial(trial, True, is_smooth)
            self.update_incumbent(trial, state.trial_sums)
            # Where 0 is outside the set, the first step finds a start inside it.
            state.is_feasible &= (
                self.objective == state.compute_merit(state.point, state.sums)
            )
            if self.objective <= 2 * problem.null_loss and not state.is_feasible:
                self.accept_trial(trial)
            else:
                self.hessian.prefetched_sample_size = 0.0
        if problem.loss.is_piecewise and not self.objective == 0.0:
            self.initialize_smoothing()

    def set_penalty(self, l2, l1, recession):
        cdef Smoothing* smoothing = &self.state.smoothing
        Solver.set_penalty(self, l2, l1, recession)
        self.last_decrease = self.smallest_decrease = INFINITY
        self.has_failed_certificate, self.ridge_limited_count = False, 0
        if not self.state.is_feasible:
            return
        self.update_incumbent(self.state.point, self.state.sums)
        if smoothing.parameter:
            smoothing.parameter *= SMOOTHING_RESTART_GROWTH
            smoothing.parameter = min(self.initial_smoothing, smoothing.parameter)
            self.has_hessian = False
            self.evaluate_point(True)

    cdef initialize_smoothing(self):
        """Smooth the loss until it has curvature over a typical residual."""
        cdef Problem problem = self.problem
        cdef Py_ssize_t n = problem.n_rows, d = problem.layout.dim
        cdef double dual_range = problem.loss.dual_upper - problem.loss.dual_lower
        cdef double parameter = 2 * problem.get_residual_scale() / dual_range
        cdef double squared_norm, strength = n * self.penalty.l2
        cdef bint may_separate = (
            problem.loss.uses_margin and n < SEPARABLE_ROWS_PER_COLUMN * d
        )
        if may_separate and strength and not self.polish:
            # Separable classes make u tiny. More smoothing acts as a stronger penalty,
            # so reducing it is a continuation method.
            # It must not make l1 set every coefficient to 0.
            squared_norm = problem.get_column_moments()[0].sum()
            strength += n * self.penalty.l1 * sqrt(squared_norm / d)
            parameter = clamp(0.01 * squared_norm / strength, parameter, 1e9)
        if has_linear_region(&problem.loss):
            self.damping = INITIAL_DAMPING
        # A loss whose own quadratic piece is as wide needs none.
        if parameter > 4 * problem.loss.conjugate_curvature:
            self.initial_smoothing = parameter
            self.state.smoothing = Smoothing(self.allocate_rows(), parameter)
            self.evaluate_point(True)

    def iterate(self, _max_iterations):
        """Take one step, unless the point turns out to be accurate enough."""
        cdef NewtonState state = self.state
        cdef double decrease = self.solve_model(self.damping)
        self.iterations += 1
        self.decrease = decrease
        if (
            state.is_feasible
            and not self.model.has_new_active_constraints(self.incumbent)
        ):
            self.finished = self.check_convergence(decrease)
            decrease = self.decrease
        if MIN_DECREASE * self.objective < decrease < 0.5 * self.smallest_decrease:
            self.smallest_decrease, self.progress_iteration = decrease, self.iterations
        if not self.finished and self.should_abort(decrease):
            self.finalize_certificate()
            self.finished = True
        if self.finished:
            return
        if decrease <= TAIL_START_DECREASE * self.objective and self.tail_start is None:
            self.record_tail_start()
        self.take_step(decrease)
        if state.smoothing.parameter:
            self.update_smoothing(decrease)
        elif self.expects_full_step and not self.finished:
            self.finished = self.certify_gradient()

    cdef bint certify_gradient(self) except -1:
        """Return whether l1 and the gradient suffice, which spares solving a model."""
        if self.polish or self.problem.is_extended or not self.penalty.l1:
            return False
        self.bound_from_gradient()
        return self.has_converged() and self.get_gap() <= self.get_excess_tolerance()

    cdef record_tail_start(self):
        cdef Py_ssize_t size = self.problem.parameter_count
        if self.may_lack_optimum() and self.state.is_feasible:
            self.tail_start = Buffer(size)
            copy_array(self.tail_start.start, self.state.point, size)

    cdef bint should_abort(self, double decrease) except -1:
        """Return whether more iterations of this solver are unlikely to certify."""
        cdef int max_stalled = MAX_STALLED
        if self.state.smoothing.parameter:
            max_stalled = MAX_STALLED_SMOOTHED
        elif self.problem.is_extended:
            max_stalled = MAX_STALLED_EXTENDED
        cdef double tail_decrease = TAIL_DECREASE * self.get_allowed_gap(self.objective)
        if self.is_uncertifiable() and decrease <= tail_decrease:
            return True
        return (
            self.has_stalled(max_stalled)
            or self.iterations > MAX_ITERATIONS
            or self.ridge_limited_count >= MAX_RIDGE_LIMITED
            or self.loses_precision()
        )

    cdef bint is_uncertifiable(self) noexcept:
        """Return whether F has no optimum, and no Hessian to bound its infimum."""
        return (
            self.known_recession is not None
            and isinstance(self.hessian, HessianOperator)
        )

    cdef double compute_damping(self, double damping) noexcept:
        """Convert relative damping to the term added to each row's Hessian weight."""
        if not damping:
            return 0.0
        cdef double weight = self.problem.get_typical_hessian_weight()
        return damping * min(weight, 2.0 / self.state.smoothing.parameter)

    cdef bint has_constant_hessian(self) noexcept:
        return self.problem.loss.kind == LossKind.SQUARED_ERROR

    cdef bint has_exact_constant_hessian(self) noexcept:
        return self.has_constant_hessian() and self.hessian.inverse_sampling_rate == 1

    cdef bint can_estimate_excess(self) noexcept:
        return self.model.is_ridge_negligible or self.problem.is_extended

    cdef bint has_gram_hessian(self) noexcept:
        return (
            self.has_exact_constant_hessian()
            and not self.damping
            and isinstance(self.hessian, DenseHessian)
        )

    cdef prepare_hessian(self, double damping):
        if not self.has_hessian:
            self.hessian.update(self.state.scores, self.state.smoothing)
            self.has_hessian = True
        self.hessian.assemble(self.compute_damping(damping))
        if self.has_gram_hessian() and not self.duality_gap.scales:
            self.duality_gap.set_scales(<DenseHessian>self.hessian)

    cdef double minimize_model(
        self, const double* base, const double* gradient, bint refine
    ) except? -1:
        cdef NewtonState state = self.state
        self.model.objective = state.compute_merit(state.point, state.sums)
        self.model.gap_tolerance = self.get_gap_tolerance()
        return self.model.minimize(
            base, gradient, SUBPROBLEM_ACCURACY * state.sums[LOSS], refine
        )

    cdef double solve_model(self, double damping) except? -1:
        """Minimise the quadratic model, and return the decrease that it predicts."""
        cdef NewtonState state = self.state
        self.prepare_hessian(damping)
        return self.minimize_model(
            state.point,
            state.sums + SCALAR_COUNT,
            self.iterations == 0 and (self.polish or self.has_gram_hessian()),
        )

    cdef bint check_convergence(self, double decrease) except -1:
        """Certify the point if the predicted gap is small; return whether to stop."""
        cdef double tolerance = self.get_gap_tolerance()
        cdef double predicted_gap = (
            self.state.sums[LOSS_GAP] + decrease * self.hessian.inverse_sampling_rate
        )
        cdef double smoothing = self.state.smoothing.parameter
        cdef Py_ssize_t stalled_count = self.iterations - self.progress_iteration
        if self.is_remote and not (smoothing or self.model.forcing_term):
            predicted_gap *= 10  # A step takes one pass, and a failed certificate two.
        cdef bint is_due = self.is_accurate(decrease) and (
            predicted_gap <= tolerance
            or decrease <= 0.1 * ROUNDING_EXCESS * self.objective
        )
        if is_due and predicted_gap <= tolerance and not self.has_converged():
            self.bound_from_gradient()
        if self.has_converged():
            return self.is_accurate(decrease)
        is_due &= decrease <= max(self.max_loss_gap, ROUNDING_EXCESS * self.objective)
        if stalled_count > STALLED_BEFORE_CERTIFYING:
            is_due |= self.iterations % CERTIFICATE_PERIOD == 0
        return is_due and self.check_certificate(decrease)

    cdef bint is_accurate(self, double decrease) noexcept:
        """Return whether the model's estimate of F - F* meets `tol="auto"`."""
        cdef const double* sums = self.state.sums
        cdef double tolerance = self.get_excess_tolerance()
        if tolerance == INFINITY:
            return True
        if self.iterations == 1 and decrease > NOISE_DECREASE * self.objective:
            return False  # A warm start must not be returned unchanged.
        if not sums[LOSS_GAP] + decrease <= tolerance + DBL_EPSILON * sums[TERM_SIZE]:
            return False
        # Coefficients gain digits after the objective stops, while convergence is fast.
        cdef double noise = DBL_EPSILON**2 * self.objective
        return not (self.polish and noise < decrease < 1e-3 * self.smallest_decrease)

    cdef bint loses_precision(self) except -1:
        """Return whether the scores' rounding exceeds a tenth of the allowed gap."""
        if not (self.duality_gap.scales and isinstance(self.hessian, DenseHessian)):
            return False
        cdef double limit = max(
            0.1 * self.get_allowed_gap(self.objective),
            10 * MIN_CERTIFIABLE_GAP * self.objective,
        )
        cdef double error = self.duality_gap.estimate_score_error(
            self.state.point, self.state.sums
        )
        return error > limit > ROUNDING_EXCESS * self.problem.null_loss

    cdef bint check_certificate(self, double decrease) except -1:
        """Certify, and return whether to stop; else prepare the model for a step."""
        cdef bint needs_precision = self.certify_solution(decrease, False)
        if self.recession is not None:
            return True
        if needs_precision and isinstance(self.hessian, DenseHessian):
            if self.get_gap() > 10 * MIN_CERTIFIABLE_GAP * self.objective:
                return True
        if self.has_converged() and self.is_accurate(decrease):
            return True
        if self.damping:
            self.solve_model(self.damping)
        if not self.has_converged():
            self.has_failed_certificate = True
            self.tighten_approximations(decrease)
        return False

    cdef bint certify_solution(self, double decrease, bint is_final) except -1:
        """Try each bound in turn, and return whether only more precision could help."""
        if self.damping:
            self.solve_model(min(self.damping, MIN_DAMPING))
        self.bound_from_model()
        if self.is_uncertifiable():
            return False
        if self.may_lack_optimum() and not self.has_converged():
            if is_final or decrease <= RECESSION_TEST_DECREASE * self.objective:
                self.search_separation()
            if self.recession is not None:
                is_final = True
            elif not is_final and decrease > RECESSION_LIMIT_DECREASE * self.objective:
                return False
        if self.hessian.inverse_sampling_rate > 1.0 and not is_final:
            if not self.duality_gap.is_ill_conditioned:  # A larger sample comes first.
                return False
        if not self.certify_extended(is_final):
            return False
        if self.may_lack_optimum() and self.duality_gap.projection.has_null_component:
            # Rows whose u has reached 0 no longer show in the step.
            self.search_recession(self.duality_gap.projection.null_component, False)
        return not self.has_converged()

    cdef RiskOperation make_correction(self) noexcept:
        """Return the operation for u after the model's step, to first order."""
        cdef RiskOperation risk = self.state.make_risk_operation()
        self.write_step()
        self.problem.set_iterate(&risk, self.state.step)
        risk.dual_source, risk.duals, risk.needs_gradient = CORRECTED, self.duals, True
        risk.hessian_weights = self.hessian.weights.start
        if self.hessian.row_norms is not None:
            risk.row_norms = self.hessian.row_norms.start
        return risk

    cdef bound_from_model(self):
        cdef RiskOperation risk = self.make_correction()
        self.problem.evaluate_risk(&risk, self.dual_sums)
        self.certify_dual(
            &risk, self.state.point, self.model.solution, self.model.multiplier
        )
        self.bound_by_hessian()

    cdef bound_from_gradient(self):
        cdef double* point = self.state.point
        copy_array(self.dual_sums, self.state.sums, self.problem.get_sums_size())
        self.certify_dual(NULL, point, point, self.model.multiplier)
        if self.has_constant_hessian():
            self.bound_by_hessian()

    cdef bound_by_hessian(self):
        cdef double tolerance = self.get_certificate_tolerance(), gap = self.get_gap()
        if not isinstance(self.hessian, DenseHessian):
            return
        cdef double useful_gap = max(tolerance, 0.5 * gap)
        if gap > tolerance and self.duality_gap.projected_gap <= useful_gap:
            self.record_gap(self.duality_gap.bound_by_hessian(self.hessian, tolerance))

    cdef search_separation(self):
        """Test the steps for a recession direction; set u = 0 in rows it separates."""
        if self.tail_start is not None:
            self.search_tail()
        self.write_step()
        self.search_recession(self.state.step, False)
        if self.recession is None:
            self.recession = self.known_recession
        if self.recession is not None:
            clear_separated_duals(self.problem, self.recession.start, self.duals)

    cpdef finalize_certificate(self):
        """Compute the best available lower bound, when the run ends early."""
        self.certify_solution(self.solve_model(min(self.damping, MIN_DAMPING)), True)

    cdef tighten_approximations(self, double decrease):
        """Reduce the inexactness that can make a certificate fail."""
        if self.model.forcing_term > MIN_FORCING_TERM:
            self.model.forcing_term *= FORCING_TERM_DECAY
        if self.hessian.inverse_sampling_rate > 1.0:
            # A sample's corrections are large, and can leave the conjugate's domain.
            self.hessian.sample_size *= 2
            self.has_hessian = False

    cdef update_smoothing(self, double decrease):
        """Update the multipliers and the parameter, once they limit the progress."""
        cdef NewtonState state = self.state
        cdef RiskOperation risk = state.make_risk_operation()
        cdef double noise = NOISE_DECREASE * self.objective
        cdef double tolerance = self.get_progress_tolerance()
        cdef double factor = SLOW_SMOOTHING_DECAY
        if self.inner_step_count < FEW_INNER_STEPS:
            factor = FAST_SMOOTHING_DECAY
        self.inner_step_count += 1
        if state.sums[LOSS_GAP] <= 0.1 * tolerance:
            # What is left is the inner solve, or rounding that the parameter magnifies.
            if decrease > noise and self.inner_step_count < MAX_INNER_STEPS:
                return
            factor = 2.0
        elif decrease > max(0.5 * state.sums[SMOOTHING_TERM], noise):
            return
        risk.duals, risk.needs_loss = <double*>state.smoothing.multipliers, False
        state.queue_risk(&risk, state.trial_sums, False)
        # The floor must be below the residuals, also those of a nearly exact fit.
        cdef double scale = self.problem.get_residual_scale()
        cdef double floor = clamp(0.01 * state.sums[LOSS], 1e-15 * scale, 1e-9 * scale)
        state.smoothing.parameter = clamp(
            factor * state.smoothing.parameter, floor, self.initial_smoothing
        )
        self.inner_step_count, self.has_hessian = 0, False
        self.evaluate_point(True)

    cdef take_step(self, double decrease):
        cdef NewtonState state = self.state
        cdef Problem problem = self.problem
        cdef double* trial = self.model.solution
        cdef double merit = state.compute_merit(state.point, state.sums)
        # A shortened step wastes the gradient, but I/O-bound rows cost more to reread.
        cdef bint has_gradient = self.expects_full_step or problem.executor.is_io_bound
        state.queue_trial(trial, has_gradient, not self.may_reuse_hessian(decrease))
        self.line_search.set_scores(state.scores, state.trial_scores, state.smoothing)
        if self.is_remote and problem.n_rows * problem.n_scores < MAX_CHEAP_GRID_SCORES:
            self.line_search.add_grid(&state.data_pass, 0, GRID_SIZE)
        state.execute_queue()
        if not state.is_feasible:
            self.restore_feasibility(trial)
            return
        cdef double gain = merit - state.compute_merit(trial, state.trial_sums)
        self.update_hessian_reuse(decrease, gain)
        cdef double length = self.choose_step_length(decrease, gain, merit)
        if length != 1.0:
            self.move_point(length)
            state.evaluate_trial(state.point, True, not self.has_hessian)
        self.accept_trial(trial if length == 1.0 else state.point)
        if length == 1.0 and not has_gradient:
            state.evaluate_point(False)
        self.update_incumbent(state.point, state.sums)
        self.update_damping(length, decrease < NEAR_ROUNDING_DECREASE * merit)
        self.expects_full_step = length >= 1.0
        if (
            self.model.is_ridge_dominant
            and length >= 1.0
            and decrease > ROUNDING_EXCESS * merit
        ):
            self.ridge_limited_count += 1
        else:
            self.ridge_limited_count = 0

    cdef void update_damping(self, double length, bint is_near_rounding) noexcept:
        cdef double floor = NEAR_ROUNDING_DAMPING if is_near_rounding else 1e-30
        if length == 1.0 and self.damping:
            self.damping = max(DAMPING_DECAY * self.damping, floor)
        elif length < SHORT_STEP_LENGTH:
            self.damping *= min(MAX_DAMPING_GROWTH, 0.5 / length)
            self.damping = clamp(self.damping, MIN_RAISED_DAMPING, MAX_DAMPING)
        elif length > 2.0:
            self.damping /= length

    cdef double choose_step_length(
        self, double decrease, double gain, double merit
    ) except? -1:
        """Return the multiple of the model's step to take, given its actual gain."""
        # Near the optimum, extrapolate only once a certificate has failed.
        cdef double min_gain = merit * (
            ROUNDING_EXCESS if self.has_failed_certificate else MIN_EXTRAPOLATED_GAIN
        )
        if gain > EXTRAPOLATION_GAIN * decrease > min_gain and self.can_extrapolate():
            return self.search_line(decrease, self.get_max_step_length())
        if not gain >= SUFFICIENT_DECREASE * decrease - ROUNDING_EXCESS * merit:
            return self.search_line(decrease, 1.0)
        return 1.0

    cdef bint can_extrapolate(self) noexcept:
        return self.get_max_step_length() > FIRST_EXTRAPOLATION

    cdef double get_max_step_length(self) noexcept:
        """Return the multiple of the model's step that stays just inside the set."""
        cdef Penalty penalty = self.penalty
        cdef const double* point = self.state.point
        cdef Py_ssize_t j
        cdef double step, bound, length = 1.0 if penalty.constraint else MAX_STEP_LENGTH
        for j in range(penalty.size if penalty.is_bounded else 0):
            step = self.model.solution[j] - point[j]
            if step:
                bound = penalty.get_upper(j) if step > 0.0 else penalty.get_lower(j)
                length = min(length, BOUNDARY_FRACTION * (bound - point[j]) / step)
        return length

    cdef double search_line(self, double decrease, double max_length) except? -1:
        cdef LineSearch search = self.line_search
        cdef bint extrapolates = max_length > 1.0
        cdef double length
        self.write_step()
        if self.is_remote:
            if not search.grid_stop:
                search.add_grid(
                    &self.state.data_pass,
                    UNIT_STEP_INDEX * extrapolates,
                    GRID_SIZE if extrapolates else UNIT_STEP_INDEX + 1,
                )
                self.state.has_queued_hessian = True  # Keep the trial's Hessian.
                self.state.execute_queue()
            length = min(search.interpolate_grid(), max_length)
            if extrapolates:  # Evaluating it costs a pass, as a new step does.
                return length if length > 2.0 else 1.0
            if length:
                return length
        return search.find_step_length(
            min(0.5 * max_length, FIRST_EXTRAPOLATION),
            max_length,
            decrease,
            1e-3 * self.state.sums[LOSS],
        )

    cdef void write_step(self) noexcept:
        cdef Py_ssize_t j
        for j in range(self.problem.parameter_count):
            self.state.step[j] = self.model.solution[j] - self.state.point[j]

    cdef void move_point(self, double length) noexcept:
        cdef double* point = self.state.point
        cdef const double* solution = self.model.solution
        cdef Py_ssize_t j
        for j in range(self.problem.parameter_count):
            if length < 1.0:
                point[j] = interpolate(point[j], solution[j], length)
            else:
                point[j] += length * (solution[j] - point[j])

    cdef restore_feasibility(self, double* trial):
        """Move to the model's solution, or to the incumbent if that is better."""
        cdef Problem problem = self.problem
        cdef NewtonState state = self.state
        cdef MaxScoreOperation search
        cdef double overshoot
        cdef double[SCALAR_COUNT] sums
        if problem.get_overflow_sign() and problem.fit_intercept:
            # An exponential could overflow, and Newton's method descends it slowly.
            problem.initialize(&search, sizeof(search), MAX_SCORE, sums, SCALAR_COUNT)
            search.scores, search.sign = state.trial_scores, problem.get_overflow_sign()
            search.reference = state.point[problem.coefficient_count]
            problem.execute(&search, sizeof(search))
            overshoot = max(0.0, sums[0] - MAX_START_SCORE)
            trial[problem.coefficient_count] -= search.sign * overshoot
            state.evaluate_trial(trial, False, False)
        if self.update_incumbent(trial, state.trial_sums) or isfinite(self.objective):
            state.evaluate_trial(self.incumbent, True, True)
            self.accept_trial(self.incumbent)
            self.has_hessian = False
        else:
            self.finished = True

    cdef double get_reuse_tolerance(self) noexcept:
        """Return the relative error of a predicted decrease that a Hessian may have."""
        return 0.3 if self.hessian.cost > EXPENSIVE_HESSIAN_PASSES else 0.1

    cdef bint may_reuse_hessian(self, double decrease) noexcept:
        """Return whether to reuse the Hessian, if it predicts this step well."""
        cdef double tolerance = self.get_reuse_tolerance()
        if self.has_exact_constant_hessian():
            return True
        if self.state.smoothing.parameter or self.is_remote or self.hessian.cost <= 1.0:
            return False
        if not decrease < tolerance * self.last_decrease:
            return False
        # A relative decrease of δ² changes the Hessian's weights by about δ.
        return self.has_constant_hessian() or (
            not self.polish and decrease < 0.4 * tolerance * tolerance * self.objective
        )

    cdef void update_hessian_reuse(self, double decrease, double gain) noexcept:
        """Keep the Hessian while it predicts well; sample more if it does not."""
        cdef double error = abs(gain / decrease - 1.0)
        cdef bint is_slow = (
            self.iterations > 4 and decrease > SLOW_DECREASE_RATIO * self.last_decrease
        )
        if self.has_exact_constant_hessian():
            return
        self.has_hessian = (
            self.may_reuse_hessian(decrease) and error < self.get_reuse_tolerance()
        )
        if is_slow or not error < MAX_PREDICTION_ERROR:
            if self.hessian.inverse_sampling_rate > 1.0:
                self.hessian.sample_size *= SAMPLE_GROWTH
        self.last_decrease = decrease
