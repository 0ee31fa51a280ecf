"""Line search on cached scores, which needs no product with X.

It finds a root of φ'(t), for φ(t) = F(w + t·d), by Newton's method with a bracket. For
remote rows, it takes the secant's root on a grid of step lengths from one data pass.
"""

cimport cython
from libc.math cimport INFINITY, fabs, ldexp, sqrt

from fastsgd._core.arrays cimport clamp, interpolate
from fastsgd._core.layout cimport Buffer
from fastsgd._core.operations cimport (
    DIRECTIONAL_CURVATURE,
    DIRECTIONAL_DERIVATIVE,
    LINE_SEARCH,
    LOSS,
    SCALAR_COUNT,
    LineSearchOperation,
    RiskOperation,
    Smoothing,
)
from fastsgd._core.sets cimport Bracket, update_bracket
from fastsgd._core.solver.executor cimport DataPass, add_operation
from fastsgd._core.solver.penalty cimport Penalty
from fastsgd._core.solver.problem cimport Problem

# A search ends once convexity bounds the remaining gain by this fraction of the gain
# that was predicted. A step above 1 is optional, so it is found only roughly.
cdef double BACKTRACKING_TOLERANCE = 0.002
cdef double EXTRAPOLATION_TOLERANCE = 0.1
# The null model only sets scales and a start, so six digits suffice.
cdef double NULL_MODEL_TOLERANCE = 1e-6
# Heuristics: a bracket with a larger ratio of its ends is bisected geometrically, but
# its upper end shrinks to no less than this fraction in one trial.
cdef double WIDE_BRACKET_RATIO = 16
cdef double MIN_BISECTION_FRACTION = 0.05
# A relative Newton correction below this is taken without an evaluation. Its error is
# about the square, which L-BFGS tolerates.
cdef double FINAL_CORRECTION = 0.4
cdef int MAX_MINIMUM_TRIALS = 60  # They span the precision of a double.


@cython.final
cdef class LineSearch:
    def __init__(self, Problem problem):
        self.problem = problem

    cdef void set_scores(
        self, const double* scores, const double* trial_scores, Smoothing smoothing
    ) noexcept:
        cdef LineSearchOperation* operation = &self.operation
        self.problem.initialize(
            operation, sizeof(operation[0]), LINE_SEARCH, NULL, SCALAR_COUNT
        )
        operation.scores, operation.trial_scores = scores, trial_scores
        operation.smoothing, self.grid_stop = smoothing, 0

    cdef void add_grid(self, DataPass* data_pass, int start, int stop) noexcept:
        cdef int index
        self.grid_start, self.grid_stop = start, stop
        for index in range(start, stop):
            self.operation.step_length = ldexp(1.0, index - UNIT_STEP_INDEX)
            self.operation.header.sums = self.grid_sums[index]
            add_operation(data_pass, &self.operation, sizeof(self.operation))

    cdef double interpolate_grid(self) noexcept:
        """Return about the best step length on the grid, or 0 if it is below it."""
        cdef double derivative, trial, last_derivative = 0.0, length = 0.0
        cdef int index
        for index in range(self.grid_start, self.grid_stop):
            trial = ldexp(1.0, index - UNIT_STEP_INDEX)
            derivative = self.grid_sums[index][DIRECTIONAL_DERIVATIVE]
            derivative += self.problem.penalty.compute_directional_derivative(
                self.start, self.step, trial
            )
            if derivative > 0.0:
                length *= 1.0 + last_derivative / (last_derivative - derivative)
            if not derivative < 0.0:
                break
            last_derivative, length = derivative, trial
        return length

    cdef evaluate_derivatives(self, double length, double* sums):
        """Write φ' and φ'' at this step length."""
        cdef Penalty penalty = self.problem.penalty
        self.operation.header.sums, self.operation.step_length = sums, length
        self.problem.execute(&self.operation, sizeof(self.operation))
        if not self.start:
            return
        sums[DIRECTIONAL_DERIVATIVE] += penalty.compute_directional_derivative(
            self.start, self.step, length
        )
        if penalty.l2:
            sums[DIRECTIONAL_CURVATURE] += penalty.compute_l2_curvature(self.step)

    cdef double find_minimum(self, double slope, double guess) except? -1:
        """Minimise a smooth φ with φ'(0) = `slope`; return 0 if it has no decrease."""
        cdef double[SCALAR_COUNT] sums
        cdef double derivative, low = 0.0, high = INFINITY, length = 1.0
        if guess > 0.0:
            length = clamp(guess, MIN_BISECTION_FRACTION, WIDE_BRACKET_RATIO)
        for _ in range(MAX_MINIMUM_TRIALS):
            self.evaluate_derivatives(length, sums)
            derivative = sums[DIRECTIONAL_DERIVATIVE]
            guess = length - derivative / sums[DIRECTIONAL_CURVATURE]
            if (
                fabs(derivative) <= -FINAL_CORRECTION * slope
                and fabs(guess - length) <= FINAL_CORRECTION * length
            ):
                return guess
            if derivative < 0.0:
                low, guess = length, min(guess, WIDE_BRACKET_RATIO * length)
            else:
                high = length
            if not derivative < -slope:  # Newton's method descends exponentials slowly.
                guess = min(guess, 0.5 * (low + high))
            if not low < guess < high:
                guess = 0.5 * (low + min(high, WIDE_BRACKET_RATIO * length))
            length = guess
        return low

    cdef double find_step_length(
        self, double length, double max_length, double decrease, double accuracy
    ) except? -1:
        """Search from `length`; F falls at about the rate `decrease` at t = 0."""
        cdef double[SCALAR_COUNT] sums
        cdef Bracket bracket = Bracket(0.0, max_length, 0)
        cdef double derivative, curvature, guess, tolerance
        cdef double low_derivative = -INFINITY, high_derivative = INFINITY
        while True:
            self.evaluate_derivatives(length, sums)
            derivative = sums[DIRECTIONAL_DERIVATIVE]
            curvature = sums[DIRECTIONAL_CURVATURE]
            if derivative < 0.0:
                low_derivative, bracket.low = derivative, length
            else:
                high_derivative, bracket.high = derivative, length
            tolerance = EXTRAPOLATION_TOLERANCE * decrease
            if max_length == 1.0:
                tolerance = min(accuracy, BACKTRACKING_TOLERANCE * decrease * length)
            if fabs(derivative) * (bracket.high - bracket.low) <= tolerance:
                return length
            guess = length - derivative / curvature
            if curvature == 0.0 and bracket.trial_count % 3:  # Secant steps, mostly.
                guess = interpolate(
                    bracket.low,
                    bracket.high,
                    low_derivative / (low_derivative - high_derivative),
                )
            # Every fourth step bisects, geometrically while the bracket is wide.
            if not (bracket.low < guess < bracket.high and bracket.trial_count % 4 < 3):
                guess = 0.5 * (bracket.low + bracket.high)
                if bracket.high > WIDE_BRACKET_RATIO * bracket.low and self.start:
                    guess = sqrt(bracket.low * bracket.high)
                    guess = max(guess, MIN_BISECTION_FRACTION * bracket.high)
            guess = update_bracket(&bracket, length, -derivative, guess)
            if guess == length:
                return bracket.low
            length = guess


def search_null_intercept(Problem problem, double lower, double upper):
    """Move the null model's intercept to its optimum between `lower` and `upper`."""
    cdef double[SCALAR_COUNT] sums
    cdef double* intercept = problem.null_point.start + problem.coefficient_count
    cdef Buffer lower_scores = problem.executor.allocate_rows(1)
    cdef Buffer upper_scores = problem.executor.allocate_rows(1)
    cdef LineSearch search = LineSearch(problem)
    cdef RiskOperation risk = problem.make_risk_operation()
    risk.point.intercept = &lower
    risk.scores_out = lower_scores.start
    risk.needs_loss = False
    problem.evaluate_risk(&risk, sums)
    risk.point.intercept, risk.scores_out = &upper, upper_scores.start
    problem.evaluate_risk(&risk, sums)
    risk.point.intercept, risk.scores_out, risk.needs_loss = intercept, NULL, True
    problem.evaluate_risk(&risk, sums)
    search.set_scores(lower_scores.start, upper_scores.start, Smoothing(NULL, 0.0))
    cdef double fraction = search.find_step_length(
        (intercept[0] - lower) / (upper - lower),
        1.0,
        INFINITY,
        NULL_MODEL_TOLERANCE * sums[LOSS],
    )
    intercept[0] = interpolate(lower, upper, fraction)
