"""Preconditioned L-BFGS, for a smooth loss plus l2.

An iteration evaluates the unit step in one reading of X. If that is far from the line's
minimum, a search on the cached scores follows, and one more product for the gradient.
With least squares, the gradient is interpolated, which gives the iterates of conjugate
gradients. The gradient g predicts the duality gap, as Σ g²/(2·l2).

Nocedal and Wright, "Numerical Optimization", second edition, section 7.2.
"""

cimport cython
from libc.math cimport INFINITY, fabs, log, sqrt

from fastsgd._core.arrays cimport clamp, clear_array, copy_array
from fastsgd._core.layout cimport Buffer
from fastsgd._core.loss cimport LossKind
from fastsgd._core.operations cimport (
    DUAL_SQUARE,
    LOSS,
    SCALAR_COUNT,
    KernelTable,
    LineSearchOperation,
    RiskOperation,
    Smoothing,
)
from fastsgd._core.solver.executor cimport DataPass, add_operation
from fastsgd._core.solver.line_search cimport LineSearch
from fastsgd._core.solver.preconditioner cimport Preconditioner
from fastsgd._core.solver.problem cimport Problem
from fastsgd._core.solver.solver cimport ROUNDING_EXCESS, Solver


cdef enum:
    # The run ends after this many iterations in which neither F nor g has progressed.
    MAX_STALLED = 100
    MAX_FAILED_CERTIFICATES = 8  # Each asks for half of the last one's predicted gap.
    # Updates of the preconditioner are this far apart at least, and then geometric.
    MIN_UPDATE_PERIOD = 3
    MAX_UPDATE_PERIOD = 40
    GRAM_PERIOD = 3  # The time between two Gram matrices, in multiples of one's cost.


# Heuristics: the preconditioner is stale once the loss or l2 changes by this factor.
cdef double STALE_LOSS_RATIO = 1.1
cdef double STALE_PENALTY_RATIO = 2.0
# The unit step is accepted if the secant puts the line's minimum within this factor.
cdef double MAX_LENGTH_ERROR = 1.7
# It must also gain this fraction of the slope (Armijo's condition). A step far into an
# exponential tail has a vanishing gradient, which the secant takes for a minimum.
cdef double SUFFICIENT_DECREASE = 0.1
# The scale of the initial matrix follows the best step length, by at most this factor.
cdef double MAX_SCALE_CHANGE = 10
# Extrapolated scores are recomputed once they have magnified rounding errors this much.
cdef double MAX_SCORE_DRIFT = 1e3


cdef inline bint differs_by(double a, double b, double ratio) noexcept:
    return a > ratio * b or b > ratio * a


@cython.final
cdef class History:
    """The last steps and their changes of the gradient, in a ring buffer."""

    cdef const KernelTable* kernels
    cdef Py_ssize_t size, capacity, count  # `count` includes overwritten pairs.
    cdef Buffer vectors, curvatures, projections
    cdef Buffer step_scales  # The factor by which each pair's curvature has fallen.

    def __init__(self, Problem problem, Py_ssize_t capacity):
        self.kernels, self.size = problem.kernels, problem.parameter_count
        self.capacity, self.vectors = capacity, Buffer(2 * capacity * self.size)
        self.curvatures, self.projections = Buffer(capacity), Buffer(capacity)
        self.step_scales = Buffer(capacity)

    cdef inline double* get_step(self, Py_ssize_t i) noexcept nogil:
        return self.vectors.start + i % self.capacity * 2 * self.size

    cdef inline double* get_change(self, Py_ssize_t i) noexcept nogil:
        return self.get_step(i) + self.size

    cdef inline Py_ssize_t get_oldest(self) noexcept nogil:
        return max(0, self.count - self.capacity)

    cdef bint measure_curvature(self, Py_ssize_t i) noexcept nogil:
        """Return whether pair i has positive curvature, which rounding can prevent."""
        cdef double curvature = self.kernels.compute_dot(
            self.get_step(i), self.get_change(i), self.size
        )
        self.curvatures.start[i % self.capacity] = curvature
        return 0.0 < curvature < INFINITY

    cdef bint append_pair(self, double curvature_decay) noexcept nogil:
        """Accept pair `count`, after dividing the others' curvature by the decay."""
        cdef Py_ssize_t i
        cdef double* step_scales = self.step_scales.start
        for i in range(self.capacity):
            step_scales[i] *= curvature_decay
        step_scales[self.count % self.capacity] = 1.0
        self.count = self.count + 1 if self.measure_curvature(self.count) else 0
        return self.count > 0

    cdef void apply_inverse(
        self, Preconditioner preconditioner, double scale, double* vector
    ) noexcept nogil:
        """Multiply by the approximate inverse Hessian (the two-loop recursion)."""
        cdef Py_ssize_t i, j, size = self.size
        cdef double factor
        for i in reversed(range(self.get_oldest(), self.count)):
            factor = self.kernels.compute_dot(self.get_step(i), vector, size)
            factor /= self.curvatures.start[i % self.capacity]
            self.projections.start[i % self.capacity] = (
                factor * self.step_scales.start[i % self.capacity]
            )
            self.kernels.add_multiple(vector, -factor, self.get_change(i), 0, size)
        preconditioner.apply_inverse(vector)
        for j in range(size):
            vector[j] *= scale
        for i in range(self.get_oldest(), self.count):
            factor = -self.kernels.compute_dot(self.get_change(i), vector, size)
            factor /= self.curvatures.start[i % self.capacity]
            factor += self.projections.start[i % self.capacity]
            self.kernels.add_multiple(vector, factor, self.get_step(i), 0, size)


@cython.final
cdef class QuasiNewton(Solver):
    """Requires l2 > 0 on every coefficient, and neither l1 nor a constraint.

    `gram_plan` has the first iteration that may precondition with a Gram matrix, that
    matrix's cost in iterations, its sample size and the start of its sampling sequence.
    """

    cdef Preconditioner preconditioner
    cdef History history
    cdef LineSearch line_search
    cdef double* point
    cdef double* gradient  # of F, with the penalty
    cdef double* direction
    cdef Buffer score_rows, spare_rows  # Spare rows hold u, or a trial's scores.
    cdef double* sums
    cdef bint is_quadratic, is_started, is_at_null_model, is_certified
    # Whether the Hessian falls in proportion to the loss, as classes separate.
    cdef bint has_exponential_tail
    cdef double gram_iteration, gram_cost, sample_size, sequence_start
    cdef Py_ssize_t total_iterations, next_update, failed_certificates
    cdef double loss_at_update
    cdef Py_ssize_t next_gram_update
    # F at `point`. It may come from interpolated scores, so it is not the incumbent's.
    cdef double value
    cdef double score_drift  # The scores' error, over a product's rounding error.
    cdef double scale  # of the preconditioner, as the initial inverse Hessian
    # The gap that the gradient predicts, and its upper limit for the next certificate.
    cdef double predicted_gap, max_predicted_gap
    cdef double earlier_excess  # The log of a predicted gap over its tolerance.

    def __init__(self, Problem problem, history_size, gram_plan, *stopping_rule):
        Solver.__init__(self, problem, *stopping_rule)
        cdef Py_ssize_t size = problem.parameter_count
        self.gram_iteration, self.gram_cost = gram_plan[:2]
        self.sample_size, self.sequence_start = gram_plan[2:]
        self.score_rows = problem.executor.allocate_rows(problem.n_scores)
        self.spare_rows = problem.executor.allocate_rows(problem.n_scores)
        self.scores, self.duals = self.score_rows.start, self.spare_rows.start
        self.preconditioner, self.scale = Preconditioner(problem, self.spare_rows), 1.0
        self.history = History(problem, history_size)
        self.point, self.gradient = self.allocate(size), self.allocate(size)
        self.direction = self.allocate(size)
        self.sums = self.dual_sums  # A certificate comes between two iterations.
        self.line_search = LineSearch(problem)
        self.line_search.start, self.line_search.step = self.point, self.direction
        self.is_quadratic = problem.loss.kind == LossKind.SQUARED_ERROR
        self.has_exponential_tail = (
            problem.loss.kind == LossKind.LOG_LOSS or problem.n_scores > 1
        )

    def start(self, x0, intercept0):
        """Begin at the null model, or at (x0, intercept0) if that is better."""
        cdef Problem problem = self.problem
        cdef RiskOperation risk = problem.make_risk_operation()
        cdef const double* null_point = problem.null_point.start
        copy_array(self.point, null_point, problem.parameter_count)
        risk.point.intercept = self.point + problem.coefficient_count
        risk.scores_out, risk.needs_gradient = self.scores, x0 is None
        problem.evaluate_risk(&risk, self.sums)
        problem.null_loss = self.sums[LOSS]
        problem.null_dual_square = self.sums[DUAL_SQUARE]
        self.update_incumbent(self.point, self.sums)
        if x0 is not None:
            self.load_point(self.point, x0, intercept0)
            self.preconditioner.center_classes(self.point)
            self.evaluate_point(self.point, self.scores, NULL)
            if not self.update_incumbent(self.point, self.sums):
                copy_array(self.point, null_point, problem.parameter_count)
                self.evaluate_point(self.point, self.scores, NULL)
        self.read_gradient()
        self.is_started, self.is_at_null_model = True, x0 is None

    def set_penalty(self, double l2, l1, recession):
        cdef History history = self.history
        cdef double increase = l2 - self.penalty.l2
        cdef Py_ssize_t i
        Solver.set_penalty(self, l2, l1, recession)
        self.max_predicted_gap, self.failed_certificates = INFINITY, 0
        self.is_certified = False
        if not self.is_started:
            return
        for i in range(history.get_oldest(), history.count):
            self.add_penalty_gradient(
                history.get_change(i), increase, history.get_step(i)
            )
            if not history.measure_curvature(i):
                history.count = 0
                break
        self.evaluate_point(self.point, self.scores, NULL)
        self.update_incumbent(self.point, self.sums)
        self.read_gradient()

    cdef void add_penalty_gradient(
        self, double* out, double l2, const double* point
    ) noexcept:
        cdef Py_ssize_t j
        for j in range(self.problem.coefficient_count):
            out[j] += l2 * self.penalty.get_weight(j) * point[j]

    cdef RiskOperation evaluate_point(
        self, double* point, double* scores, double* duals
    ) except *:
        """Compute the scores, the loss and its gradient, in one reading of X."""
        cdef RiskOperation risk = self.problem.make_risk_operation()
        risk.point, risk.scores_out = self.problem.split_parameters(point), scores
        risk.duals, risk.needs_gradient = duals, True
        self.problem.evaluate_risk(&risk, self.sums)
        return risk

    cdef double compute_value(self, const double* point) noexcept:
        return self.sums[LOSS] + self.penalty.compute_value(point)

    cdef void read_gradient(self) noexcept:
        """Take the state from a new evaluation of `point`."""
        cdef Py_ssize_t size = self.problem.parameter_count
        copy_array(self.gradient, self.sums + SCALAR_COUNT, size)
        self.add_penalty_gradient(self.gradient, self.penalty.l2, self.point)
        self.value, self.score_drift = self.compute_value(self.point), 1.0
        self.predict_gap()

    cdef void predict_gap(self) noexcept:
        cdef Py_ssize_t j
        cdef double total = 0.0
        if self.penalty.weights:
            for j in range(self.problem.coefficient_count):
                total += self.gradient[j] * self.gradient[j] / self.penalty.weights[j]
        else:
            total = self.problem.kernels.compute_dot(
                self.gradient, self.gradient, self.problem.coefficient_count
            )
        self.predicted_gap = 0.5 * total / self.penalty.l2

    def iterate(self, _max_iterations):
        """Take one step, and certify the point if its gradient is small enough."""
        self.update_preconditioner()
        self.iterations += 1
        self.total_iterations += 1
        cdef bint has_moved = self.take_step()
        cdef double tolerance = self.get_certificate_tolerance()
        if self.predicted_gap <= min(tolerance, self.max_predicted_gap):
            self.finalize_certificate()
            self.max_predicted_gap = self.predicted_gap * min(
                0.5, tolerance / self.get_gap()
            )
            self.failed_certificates += 1
        if (
            self.has_converged()
            or not has_moved
            or self.failed_certificates >= MAX_FAILED_CERTIFICATES
            or self.has_stalled_gradient()
        ):
            self.finalize_certificate()
            self.finished = True

    cdef bint has_stalled_gradient(self) noexcept:
        if self.predicted_gap < 0.5 * self.progress_gap or (
            self.progress_objective - self.objective > self.get_progress_tolerance()
        ):
            self.progress_gap = min(self.progress_gap, self.predicted_gap)
            self.progress_objective = self.objective
            self.progress_iteration = self.iterations
        cdef Py_ssize_t stalled_count = self.iterations - self.progress_iteration
        return stalled_count > max(<Py_ssize_t>MAX_STALLED, self.progress_iteration)

    cdef update_preconditioner(self):
        cdef Preconditioner preconditioner = self.preconditioner
        cdef Py_ssize_t total = self.total_iterations
        cdef Py_ssize_t period = min(
            MIN_UPDATE_PERIOD + total, <Py_ssize_t>MAX_UPDATE_PERIOD
        )
        preconditioner.set_spare_rows(self.spare_rows)
        cdef bint is_stale = differs_by(
            self.penalty.l2, preconditioner.l2, STALE_PENALTY_RATIO
        )
        cdef bint has_new_moments = total == 0 or (
            total >= self.next_update
            and not preconditioner.is_flat
            and self.has_new_weights()
        )
        cdef bint has_new_gram = (
            preconditioner.gram is not None
            and has_new_moments
            and total >= self.next_gram_update
        )
        if preconditioner.gram is None and self.needs_gram():
            preconditioner.use_gram(self.sample_size, self.sequence_start)
            has_new_moments |= self.has_new_weights()
            has_new_gram, self.history.count, self.scale = True, 0, 1.0
        if has_new_gram:
            preconditioner.update_gram(self.scores)
            self.next_gram_update = total + <Py_ssize_t>(GRAM_PERIOD * self.gram_cost)
        if has_new_moments:
            if self.is_at_null_model and not self.problem.layout.by_feature:
                preconditioner.set_null_moments()
            else:
                preconditioner.update_moments(self.scores)
            self.next_update, self.loss_at_update = total + period, self.sums[LOSS]
        if has_new_moments or has_new_gram or is_stale:
            preconditioner.assemble()
        if has_new_gram or (is_stale and preconditioner.gram is not None):
            preconditioner.factorize_correlations()

    cdef bint needs_gram(self) noexcept:
        """Tell whether it is due, and cheaper than finishing at the recent rate."""
        cdef double excess = log(self.predicted_gap / self.get_certificate_tolerance())
        cdef double window_start = max(0.0, 0.5 * self.gram_iteration)
        if self.iterations <= window_start:
            self.earlier_excess = excess
        if self.iterations < self.gram_iteration:
            return False
        cdef double rate = (self.earlier_excess - excess) / (
            self.iterations - window_start
        )
        cdef double allowed = self.gram_cost - (self.iterations - self.gram_iteration)
        return not (allowed > 0.0 and excess < rate * allowed)

    cdef bint has_new_weights(self) noexcept:
        return not self.is_quadratic and differs_by(
            self.sums[LOSS], self.loss_at_update, STALE_LOSS_RATIO
        )

    cdef bint take_step(self) except -1:
        """Return False if rounding errors leave no step that lowers F."""
        cdef History history = self.history
        cdef const KernelTable* kernels = self.problem.kernels
        cdef Py_ssize_t j, size = self.problem.parameter_count
        with nogil:
            for j in range(size):
                self.direction[j] = -self.gradient[j]
            history.apply_inverse(self.preconditioner, self.scale, self.direction)
        cdef double slope = kernels.compute_dot(self.gradient, self.direction, size)
        if not -INFINITY < slope < 0.0:
            return False
        cdef double* step = history.get_step(history.count)
        cdef double* change = history.get_change(history.count)
        cdef double length = 1.0, previous_value = self.value
        self.is_at_null_model = self.is_certified = False
        copy_array(step, self.point, size)
        kernels.add_multiple(step, 1.0, self.direction, 0, size)
        self.evaluate_point(step, self.duals, NULL)
        self.update_incumbent(step, self.sums)
        self.value = self.compute_value(step)
        cdef bint has_decreased = self.value <= (
            previous_value * (1 + ROUNDING_EXCESS) + SUFFICIENT_DECREASE * slope
        )
        self.write_gradient_change(step, change)
        cdef double best = -slope / kernels.compute_dot(change, self.direction, size)
        if self.is_quadratic:
            length = best if 0.0 < best < INFINITY else 0.0
            for j in range(size):
                change[j] *= length
        elif has_decreased and 1 / MAX_LENGTH_ERROR < best < MAX_LENGTH_ERROR:
            self.score_rows, self.spare_rows = self.spare_rows, self.score_rows
            self.scores, self.duals, self.score_drift = self.duals, self.scores, 1.0
        else:
            self.line_search.set_scores(self.scores, self.duals, Smoothing(NULL, 0.0))
            best = length = self.line_search.find_minimum(slope, best)
            copy_array(step, self.point, size)
            kernels.add_multiple(step, length, self.direction, 0, size)
            self.evaluate_on_line(step, length)
            self.value = self.compute_value(step)
            self.write_gradient_change(step, change)
        clear_array(step, size)
        kernels.add_multiple(step, length, self.direction, 0, size)
        kernels.add_multiple(self.point, length, self.direction, 0, size)
        kernels.add_multiple(self.gradient, 1.0, change, 0, size)
        self.predict_gap()
        cdef double decay = 1.0
        if self.has_exponential_tail:
            decay = clamp(previous_value / self.value, 1.0, MAX_SCALE_CHANGE)
        if not history.append_pair(decay):
            return False
        # Without a history, the step length is the scale's whole error.
        best = (best if history.count == 1 else sqrt(best)) * decay
        self.scale *= clamp(best, 1 / MAX_SCALE_CHANGE, MAX_SCALE_CHANGE)
        return True

    cdef void write_gradient_change(self, const double* point, double* change) noexcept:
        """Subtract `gradient` from the gradient at the point that `sums` belongs to."""
        cdef Py_ssize_t size = self.problem.parameter_count
        copy_array(change, self.sums + SCALAR_COUNT, size)
        self.add_penalty_gradient(change, self.penalty.l2, point)
        self.problem.kernels.add_multiple(change, -1.0, self.gradient, 0, size)

    cdef evaluate_on_line(self, double* point, double length):
        """Like `evaluate_point`, but interpolate the scores if that is accurate."""
        cdef Problem problem = self.problem
        cdef DataPass data_pass
        cdef double[SCALAR_COUNT] unused_sums
        self.score_drift = fabs(1.0 - length) * self.score_drift + length
        if self.score_drift > MAX_SCORE_DRIFT or length * MAX_SCORE_DRIFT < 1.0:
            self.evaluate_point(point, self.scores, NULL)
            self.update_incumbent(point, self.sums)
            self.score_drift = 1.0
            return
        cdef LineSearchOperation move = self.line_search.operation
        move.step_length, move.scores_out = length, self.scores
        move.header.sums, data_pass.count = unused_sums, 0
        add_operation(&data_pass, &move, sizeof(move))
        cdef RiskOperation risk = problem.make_risk_operation()
        risk.scores, risk.needs_gradient = self.scores, True
        problem.set_risk_output(&risk, self.sums)
        add_operation(&data_pass, &risk, sizeof(risk))
        problem.executor.execute(&data_pass)

    cpdef finalize_certificate(self):
        """Certify `point`, from scores without the rounding errors of their updates."""
        if self.is_certified:
            return
        cdef RiskOperation risk = self.evaluate_point(
            self.point, self.scores, self.duals
        )
        self.update_incumbent(self.point, self.sums)
        self.read_gradient()
        self.certify_dual(&risk, self.point, self.point, 0.0)
        self.is_certified = True
