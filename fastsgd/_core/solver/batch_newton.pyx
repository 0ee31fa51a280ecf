"""Several points of a path per data pass, for rows whose passes have a high latency.

The points take their steps together, with the Hessian of the middle one: the chord
method. Each is certified from its gradient.
"""

from libc.math cimport INFINITY

from fastsgd._core.arrays cimport copy_array
from fastsgd._core.operations cimport SCALAR_COUNT, RiskOperation
from fastsgd._core.solver.detached_newton cimport DetachedNewton
from fastsgd._core.solver.solver cimport Solver
from fastsgd._core.solver.subproblem cimport NewtonModel


cdef enum:
    MAX_BATCH_SIZE = 16
    MAX_ROUNDS = 12


# One Hessian serves the penalties down to this fraction of a batch's first.
cdef double MIN_PENALTY_RATIO = 0.45
# A point leaves the batch unless each step cuts its predicted decrease to this ratio.
cdef double MAX_DECREASE_RATIO = 0.3


cdef class BatchNewton(DetachedNewton):
    """Its Hessian must be dense. `upcoming` gives the penalties to solve ahead."""

    cdef list batch  # The penalties that the two arrays are for.
    cdef double* points
    cdef double* point_sums

    def __init__(self, NewtonModel model, *stopping_rule):
        DetachedNewton.__init__(self, model, *stopping_rule)
        self.batch = []
        self.points = self.allocate(MAX_BATCH_SIZE * self.problem.parameter_count)
        self.point_sums = self.allocate(MAX_BATCH_SIZE * self.problem.get_sums_size())

    cdef double* get_point(self, Py_ssize_t index) noexcept:
        return self.points + index * self.problem.parameter_count

    cdef double* get_sums(self, Py_ssize_t index) noexcept:
        return self.point_sums + index * self.problem.get_sums_size()

    cdef bint solve_detached(self) except -1:
        strengths = self.penalty.l2, self.penalty.l1
        if strengths not in self.batch:
            self.plan_batch(strengths)
            if len(self.batch) < 3:
                self.batch = []
                return False
            self.solve_batch()
            self.select_penalty(0)
        cdef Py_ssize_t index = self.batch.index(strengths)
        if self.update_incumbent(self.get_point(index), self.get_sums(index)):
            self.has_point = True
            copy_array(self.point, self.get_point(index), self.problem.parameter_count)
            copy_array(self.sums, self.get_sums(index), self.problem.get_sums_size())
            if self.test_point(self.point, self.sums) == 0.0:
                return True
        self.has_hessian = False  # The middle point may have been far off.
        return False

    cdef plan_batch(self, tuple strengths):
        self.batch = [strengths]
        for l2, l1 in self.upcoming[:MAX_BATCH_SIZE - 1]:
            if not l2 + l1 > MIN_PENALTY_RATIO * sum(strengths):
                break
            self.batch.append((l2, l1))

    cdef select_penalty(self, Py_ssize_t index):
        """Reset the incumbent to the state's point, or to the last solution."""
        Solver.set_penalty(self, *self.batch[index], None)
        self.update_incumbent(self.state.point, self.state.sums)
        if self.has_point:
            self.update_incumbent(self.point, self.sums)

    cdef double test_point(self, double* point, const double* sums) except -1:
        """Return 0 for a solution; else solve its model, and return the decrease."""
        self.prepare_hessian(0.0)
        cdef bint is_certified = self.certify_point(point, sums)
        if is_certified and self.get_gap() <= self.get_excess_tolerance():
            return 0.0
        cdef double decrease = self.minimize_model(point, sums + SCALAR_COUNT, False)
        if is_certified and self.can_estimate_excess():
            if decrease <= MAX_DECREASE_RATIO * self.get_excess_tolerance():
                return 0.0
        return decrease if decrease > 0.0 else INFINITY

    cdef solve_batch(self):
        cdef Py_ssize_t index, size = self.problem.parameter_count
        cdef double* start = self.point if self.has_point else self.state.point
        cdef double* sums = self.sums if self.has_point else self.state.sums
        cdef double[MAX_BATCH_SIZE] decreases
        cdef double decrease
        cdef list active = list(range(len(self.batch)))
        self.prepare_hessian(0.0)
        for index in active:
            self.select_penalty(index)
            self.minimize_model(start, sums + SCALAR_COUNT, False)
            copy_array(self.get_point(index), self.model.solution, size)
            decreases[index] = INFINITY
        for round_index in range(MAX_ROUNDS):
            self.evaluate_points(active, round_index == 0)
            previous, active = active, []
            for index in previous if round_index < MAX_ROUNDS - 1 else ():
                self.select_penalty(index)
                decrease = self.test_point(self.get_point(index), self.get_sums(index))
                if 0.0 < decrease < MAX_DECREASE_RATIO * decreases[index]:
                    copy_array(self.get_point(index), self.model.solution, size)
                    decreases[index] = decrease
                    active.append(index)
            if not active:
                return

    cdef evaluate_points(self, list indices, bint updates_hessian):
        cdef RiskOperation risk
        cdef Py_ssize_t index
        cdef bint is_middle
        for index in indices:
            is_middle = updates_hessian and index == len(indices) // 2
            risk = self.problem.make_risk_operation()
            self.problem.set_iterate(&risk, self.get_point(index))
            risk.needs_gradient = True
            risk.scores_out = self.state.trial_scores if is_middle else NULL
            self.state.queue_risk(&risk, self.get_sums(index), is_middle)
        self.state.execute_queue()
        if updates_hessian:
            self.hessian.update(self.state.trial_scores, self.state.smoothing)
