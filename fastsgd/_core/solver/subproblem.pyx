"""Minimise a convex model of the loss plus the exact penalty, over the constraint set.

For a multiplier μ of the one non-separable constraint c(w) <= bound, the Lagrangian's
penalty is separable. A safeguarded Newton iteration solves c(w(μ)) = bound for μ.
"""

from libc.math cimport INFINITY, fabs, isfinite, sqrt

from fastsgd._core.arrays cimport clamp, copy_array, interpolate
from fastsgd._core.layout cimport Buffer
from fastsgd._core.sets cimport (
    HAS_BOX,
    HAS_L1,
    Bounds,
    Bracket,
    compute_inverse_metric,
    minimize_separable,
    update_bracket,
)
from fastsgd._core.solver.penalty cimport (
    BALL,
    NO_CONSTRAINT,
    SIMPLEX,
    ConstraintKind,
    Penalty,
    SeparableTerms,
)
from fastsgd._core.vector cimport LANES, load, splat, store, vec

# The relative error of c(w) that about ten roundings leave.
cdef double CONSTRAINT_TOLERANCE = 2e-15
# While an iteration leaves more than this fraction of the excess, the multiplier's step
# grows geometrically: a heuristic that brackets the root sooner, and may overshoot it.
cdef double SLOW_EXCESS_RATIO = 0.5
cdef double STEP_GROWTH = 8


cdef class Subproblem:
    """A convex model of the loss, to minimise together with the penalty."""

    cdef int solve_for_multiplier(self, double multiplier) except -1 nogil:
        return 0

    cdef void initialize(self, Penalty penalty, Py_ssize_t size, double* solution):
        self.penalty, self.size, self.solution = penalty, size, solution
        if penalty.constraint:
            self.bracket_solutions = Buffer(2 * size)

    cdef int solve(self, double accuracy) except -1 nogil:
        """Find the multiplier and the solution, to within `accuracy` in the model."""
        cdef ConstraintKind constraint = self.penalty.constraint
        cdef Bracket search = Bracket(-INFINITY, INFINITY, 0)
        cdef double current, previous_excess, min_step, guess, excess = INFINITY
        cdef double next_multiplier = self.multiplier
        cdef double bound = self.penalty.constraint_bound
        # The excess c(w) - bound at the two ends of the bracket.
        cdef double above = INFINITY, below = -INFINITY, error
        cdef double* saved_solution
        if constraint == NO_CONSTRAINT:
            return self.solve_for_multiplier(0.0)
        while True:
            min_step = STEP_GROWTH * fabs(next_multiplier - self.multiplier)
            self.multiplier = current = next_multiplier
            self.solve_for_multiplier(current)
            previous_excess = excess
            excess = self.penalty.evaluate_constraint(self.solution) - bound
            if not excess / previous_excess > SLOW_EXCESS_RATIO:
                min_step = 0.0
            if fabs(excess) <= CONSTRAINT_TOLERANCE * fabs(bound):
                break
            if constraint != SIMPLEX and current == 0.0 and excess < 0.0:
                break
            above, below = (excess, below) if excess > 0.0 else (above, excess)
            saved_solution = self.bracket_solutions.start
            saved_solution += 0 if excess > 0.0 else self.size
            copy_array(saved_solution, self.solution, self.size)
            guess = self.guess_multiplier(&search, excess, min_step)
            next_multiplier = update_bracket(&search, current, excess, guess)
            error = (search.high - search.low) * min(above, -below)
            error *= bound if constraint == BALL else 1.0
            if isfinite(above - below) and (
                next_multiplier == current or error <= accuracy
            ):
                self.blend_solutions(&search, above, -below)
                break
            if next_multiplier == current:
                break
        self.restore_feasibility()
        return 0

    cdef void restore_feasibility(self) noexcept nogil:
        self.penalty.restore_feasibility(self.solution)

    cdef void interpolate_points(
        self, const double* start, const double* end, double fraction, double* out
    ) noexcept nogil:
        cdef Py_ssize_t j
        for j in range(self.size):
            out[j] = interpolate(start[j], end[j], fraction)

    cdef double guess_multiplier(
        self, const Bracket* search, double excess, double min_step
    ) noexcept nogil:
        """Take a Newton step on the multiplier, with a limited length."""
        cdef double current = self.multiplier, bound = self.penalty.constraint_bound
        cdef double distance = (
            (search.high - current) if excess > 0.0 else (current - search.low)
        )
        cdef double step = fabs(excess) / self.constraint_sensitivity
        cdef double max_step = self.gradient_size
        if self.penalty.constraint == BALL:  # 1/norm is the nearly linear quantity.
            step *= (bound + excess) ** 2 / bound
            max_step /= bound
        step = max(step, min_step, 1e-15 * fabs(current))
        if not step < distance:
            step = 0.5 * distance
        step = min(step, max(max_step, 100 * fabs(current)))
        current += step if excess > 0.0 else -step
        return current if self.penalty.constraint == SIMPLEX else max(0.0, current)

    cdef void blend_solutions(
        self, const Bracket* search, double above, double below
    ) noexcept nogil:
        """Mix the solutions on the two sides of the multiplier, to meet the bound."""
        # From the nearer side, since the other may be far less accurate.
        cdef const double* solutions = self.bracket_solutions.start
        cdef const double* near = solutions + self.size * (above > below)
        cdef const double* far = solutions + self.size * (above <= below)
        cdef double fraction = min(above, below) / (above + below)
        self.interpolate_points(near, far, fraction, self.solution)
        self.multiplier = interpolate(search.low, search.high, above / (above + below))


cdef class DiagonalProxSolver(Subproblem):
    """Σ proximal_weights·w²/2 - prox_input·w, which separates by group."""

    cdef int solve_for_multiplier(self, double multiplier) except -1 nogil:
        cdef SeparableTerms terms = self.penalty.get_terms(multiplier)
        cdef const Bounds* bounds = &self.penalty.bounds
        cdef Py_ssize_t j
        cdef vec w, metric, argument
        cdef vec quadratic = splat(terms.quadratic), threshold = splat(terms.threshold)
        cdef double* x = self.solution
        for j from 0 <= j < self.size by LANES:
            if self.penalty.weights:
                quadratic = self.penalty.load_quadratic_terms(multiplier, j)
                threshold = self.penalty.load_thresholds(multiplier, j)
            metric = load(self.proximal_weights + j, LANES) + quadratic
            argument = load(self.prox_input + j, LANES)
            argument += self.penalty.load_linear_terms(&terms, j)
            w = minimize_separable(
                argument,
                compute_inverse_metric(metric, 0.0),
                threshold,
                bounds,
                j,
                LANES,
                HAS_L1 | HAS_BOX,
            )
            store(x + j, w, LANES)
        for j in range(self.penalty.group_count):
            if not self.penalty.is_separable_group(j):
                shrink_group(self, j, multiplier)
        self.constraint_sensitivity, self.gradient_size = 0.0, 1e-300
        for j in range(self.size if self.penalty.constraint else 0):
            self.gradient_size = max(self.gradient_size, abs(self.prox_input[j]))
            if self.penalty.get_lower(j) < x[j] < self.penalty.get_upper(j) and x[j]:
                terms = self.penalty.get_coefficient_terms(multiplier, j)
                self.constraint_sensitivity += self.penalty.get_normal(x, j) ** 2 / (
                    self.proximal_weights[j] + terms.quadratic
                )
        return 0


cdef void shrink_group(
    DiagonalProxSolver solver, Py_ssize_t g, double multiplier
) noexcept nogil:
    """Write w = argument·norm / (metric·norm + threshold), for its own norm.

    Newton's method on the norm rises monotonically from 0.
    """
    cdef Py_ssize_t j, start = solver.penalty.group_starts[g]
    cdef Py_ssize_t size = solver.penalty.group_starts[g + 1] - start
    cdef const Py_ssize_t* members = solver.penalty.group_members + start
    cdef SeparableTerms terms = solver.penalty.get_coefficient_terms(
        multiplier, members[0]
    )
    cdef double threshold = solver.penalty.l1 * solver.penalty.group_weights[g]
    cdef double metric, inverse, ratio, square, slope, change, norm = 0.0
    while True:
        square = slope = 0.0
        for j in members[:size]:
            metric = solver.proximal_weights[j] + terms.quadratic
            inverse = 1.0 / (metric * norm + threshold)
            ratio = terms.center_weight * solver.penalty.get_center(j)
            ratio = inverse * clamp(  # A member's bounds are 0 or infinite.
                ratio + solver.prox_input[j],
                solver.penalty.get_lower(j),
                solver.penalty.get_upper(j),
            )
            solver.solution[j] = ratio * norm
            square += ratio * ratio
            slope += ratio * ratio * metric * inverse
        change = square * (sqrt(square) - 1.0) / slope
        if not norm < norm + change < INFINITY:
            return
        norm += change


cdef class NewtonModel(Subproblem):
    """gradient·d + dᵀ·hessian·d / 2, for the step d from `base`."""

    cdef double minimize(
        self, const double* base, const double* gradient, double accuracy, bint refine
    ) except? -1:
        """Leave the minimiser in `solution`, and return the decrease it predicts."""
        raise NotImplementedError

    cdef bint has_new_active_constraints(self, const double* point) noexcept:
        """Return whether the solution is at a zero or a bound where `point` is not."""
        cdef Penalty penalty = self.penalty
        cdef double x, threshold
        cdef Py_ssize_t j
        for j in range(penalty.size):
            x = self.solution[j]
            threshold = penalty.get_coefficient_terms(self.multiplier, j).threshold
            if x != point[j] and not (
                penalty.get_lower(j) < x < penalty.get_upper(j) and (x or not threshold)
            ):
                return True
        return False
