"""The method of newton.pyx in double-double arithmetic, with iterative refinement of u.

It takes over where double precision cannot certify: nearly collinear columns, scores
that cancel, and rows with huge entries.
"""

from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, fabs, sqrt

from fastsgd._core.arrays cimport compute_dot
from fastsgd._core.extended cimport (
    ExtendedArray,
    get_element,
    set_element,
    subtract_extended,
)
from fastsgd._core.loss cimport has_linear_region
from fastsgd._core.operations cimport DUAL_SQUARE, LOSS, SCALAR_COUNT, RiskOperation
from fastsgd._core.solver.extended_active_set cimport ExtendedActiveSetSolver
from fastsgd._core.solver.hessian cimport ExtendedHessian
from fastsgd._core.solver.newton cimport FIRST_EXTRAPOLATION, INITIAL_DAMPING, Newton
from fastsgd._core.solver.newton_state cimport NewtonState
from fastsgd._core.solver.problem cimport Problem
from fastsgd._core.solver.solver cimport MIN_CERTIFIABLE_GAP, ROUNDING_EXCESS

from fastsgd._core.solver.extended_groups import ExtendedGroupSolver


cdef enum:
    # Each gains 16 digits, so a row with an entry of 1e38 gets its u of 1e-38.
    DUAL_REFINEMENTS = 3
    RECOVERY_PERIOD = 6  # in failed certificates
    MAX_NEIGHBOURS = 24  # Each costs a pass.


# The minimum damping keeps a direction with a gradient from counting as a null vector.
cdef double MIN_EXTENDED_DAMPING = 1e-12
# Another rounding of a coefficient is tried if it moves the scores by this much.
cdef double MIN_NEIGHBOUR_MOVEMENT = 1e-3
# Beside an entry of 1e38, a gain this far below the objective still matters.
cdef double LINE_SEARCH_ACCURACY = 1e-40
# A shorter step suggests that a null vector was wrong; a heuristic.
cdef double MIN_STEP_LENGTH = 1e-6
# Scales a separating point away from the loss's breakpoints, for a little penalty.
cdef double MARGIN_GROWTH = 1.01


cdef class ExtendedNewton(Newton):
    """Only the incumbent is rounded to doubles, so rounding never disturbs a step."""

    cdef ExtendedActiveSetSolver active_set
    cdef double* optimum
    cdef double* rounded
    cdef int failure_count
    cdef bint has_failed_step

    def __init__(self, Problem problem, *stopping_rule):
        if problem.penalty.group_count:
            self.active_set = ExtendedGroupSolver(ExtendedHessian(problem))
        else:
            self.active_set = ExtendedActiveSetSolver(ExtendedHessian(problem))
        Newton.__init__(self, self.active_set, *stopping_rule)
        self.optimum = self.allocate(problem.get_iterate_size())
        self.rounded = self.allocate(problem.parameter_count)
        self.duality_gap.set_scales(None)

    cdef bint update_incumbent(self, const double* point, const double* sums) except -1:
        cdef Py_ssize_t size = self.problem.parameter_count
        cdef double value = sums[LOSS] + self.penalty.compute_value(point)
        if not compute_dot(point + size, point + size, size):
            return Newton.update_incumbent(self, point, sums)
        if not value <= self.objective * (1 + 100 * MIN_CERTIFIABLE_GAP):
            return False
        self.active_set.round_point(point, self.rounded)
        if self.penalty.constraint:
            self.penalty.restore_feasibility(self.rounded)
        cdef double rounded_value = self.evaluate_rounded()
        if self.objective - value > 0.1 * self.get_allowed_gap(value):
            self.search_neighbours(rounded_value)
        return self.objective <= rounded_value < INFINITY

    cdef double evaluate_rounded(self) except -1:
        """Update the incumbent with `rounded`, and return that point's objective."""
        cdef double[SCALAR_COUNT] sums
        cdef RiskOperation risk = self.problem.make_risk_operation()
        risk.point = self.problem.split_parameters(self.rounded)
        self.problem.evaluate_risk(&risk, sums)
        Newton.update_incumbent(self, self.rounded, sums)
        return sums[LOSS] + self.penalty.compute_value(self.rounded)

    cdef search_neighbours(self, double value):
        """Try other roundings, where the nearest has put a row on a steep side."""
        cdef double start, step, trial
        cdef Py_ssize_t j, count = 0
        cdef int side
        for j in range(self.problem.coefficient_count):
            start = self.rounded[j]
            step = 2 * DBL_EPSILON * fabs(start)
            if (
                step * self.duality_gap.scales[j] < MIN_NEIGHBOUR_MOVEMENT
                or count >= MAX_NEIGHBOURS
            ):
                continue
            for side in range(-1, 2, 2):
                self.rounded[j] = start + side * step
                count += 1
                trial = self.evaluate_rounded()
                if trial < value and self.penalty.contains(self.rounded):
                    value = trial
                    break
                self.rounded[j] = start
        if self.problem.loss.uses_margin:
            for j in range(self.problem.parameter_count):
                self.rounded[j] *= MARGIN_GROWTH
            self.evaluate_rounded()

    cdef double choose_step_length(
        self, double decrease, double gain, double merit
    ) except? -1:
        cdef double length = 1.0, rounding = ROUNDING_EXCESS * merit
        if self.problem.loss.is_piecewise or not 0.0 < decrease < rounding:
            length = Newton.choose_step_length(self, decrease, gain, merit)
        elif not gain >= -rounding:
            length = self.search_line(decrease, 1.0)
        elif self.has_failed_certificate and self.can_extrapolate():
            # The objective no longer shows an exponential tail, but its derivative may.
            length = self.search_line(decrease, self.get_max_step_length())
            if length < FIRST_EXTRAPOLATION:  # Only a full step meets bounds exactly.
                self.state.evaluate_trial(self.model.solution, True, False)
                length = 1.0
        self.has_failed_step = length < MIN_STEP_LENGTH
        return length

    cdef double search_line(self, double decrease, double max_length) except? -1:
        """Search on the step's own products, which the trial's scores have rounded."""
        cdef NewtonState state = self.state
        cdef double[SCALAR_COUNT] sums
        cdef RiskOperation risk = self.problem.make_risk_operation()
        self.write_step()
        self.problem.set_iterate(&risk, state.step)
        risk.scores_out, risk.needs_loss = state.trial_scores, False
        self.problem.evaluate_risk(&risk, sums)
        self.line_search.operation.is_difference = True
        cdef double length = self.line_search.find_step_length(
            min(0.5 * max_length, FIRST_EXTRAPOLATION),
            max_length,
            decrease,
            LINE_SEARCH_ACCURACY * state.sums[LOSS],
        )
        if length == 1.0:
            state.evaluate_trial(self.model.solution, True, False)
        return length

    cdef double solve_model(self, double damping) except? -1:
        cdef ExtendedActiveSetSolver model = self.active_set
        model.scales = self.duality_gap.scales
        model.gradient_noise = (
            4 * model.matrix.resolution * sqrt(self.state.sums[DUAL_SQUARE])
        )
        model.trusts_null_vectors = not self.has_failed_step
        return Newton.solve_model(self, damping)

    cdef void write_step(self) noexcept:
        cdef ExtendedArray start = self.active_set.split_point(self.state.point)
        cdef ExtendedArray end = self.active_set.split_point(self.model.solution)
        cdef ExtendedArray step = self.active_set.split_point(self.state.step)
        cdef Py_ssize_t j
        for j in range(self.problem.parameter_count):
            set_element(
                step, j, subtract_extended(get_element(end, j), get_element(start, j))
            )

    cdef void move_point(self, double length) noexcept:
        cdef double* point = self.state.point
        self.model.interpolate_points(point, self.model.solution, length, point)

    cdef double compute_damping(self, double damping) noexcept:
        if self.has_constant_hessian():
            return 0.0
        return max(damping, MIN_EXTENDED_DAMPING)

    cdef bound_from_gradient(self):
        """Only the refined dual point is accurate enough."""

    cdef bound_from_model(self):
        cdef RiskOperation risk = self.make_correction()
        cdef int _
        self.problem.evaluate_risk(&risk, self.dual_sums)
        risk.base_duals = self.duals
        for _ in range(DUAL_REFINEMENTS):
            self.active_set.refine_solution(
                self.dual_sums + SCALAR_COUNT, self.state.step, self.optimum
            )
            self.problem.evaluate_risk(&risk, self.dual_sums)
        risk.base_duals = NULL
        self.certify_dual(&risk, self.state.point, self.optimum, self.model.multiplier)

    cdef tighten_approximations(self, double decrease):
        """Periodically replace a step that the Hessian may be blocking.

        A row with a huge entry acts as a bound that only its curvature enforces, so it
        is released once the step takes its u to the boundary. Under a loss with linear
        pieces, a direction can have too little curvature to be resolved.
        """
        cdef int cycle_index = self.failure_count % RECOVERY_PERIOD
        self.failure_count += 1
        if self.has_constant_hessian():
            return
        cdef bint is_half_cycle = cycle_index == RECOVERY_PERIOD // 2
        if is_half_cycle and has_linear_region(&self.problem.loss):
            self.damping = max(self.damping, INITIAL_DAMPING)
        elif cycle_index == 0 or decrease <= (100 * DBL_EPSILON) ** 2 * self.objective:
            self.hessian.update(self.state.scores, self.state.smoothing)
            (<ExtendedHessian>self.hessian).operation.base_duals = self.duals
        else:
            return
        self.decrease = self.solve_model(self.damping)
