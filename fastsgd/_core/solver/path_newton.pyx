"""Newton's method along a path, with a predictor step for each new penalty.

A reused or sampled Hessian mispredicts the change in the gradient by a vector that
varies slowly along the path. The predictor extrapolates it, and adds it to the model.
"""

cimport cython
from libc.math cimport fabs, log
from libc.string cimport memmove

from fastsgd._core.arrays cimport copy_array
from fastsgd._core.operations cimport SCALAR_COUNT
from fastsgd._core.solver.hessian cimport DenseHessian
from fastsgd._core.solver.newton cimport Newton
from fastsgd._core.solver.subproblem cimport NewtonModel

# The error is only extrapolated between steps in the penalty of about equal ratios.
cdef double STEP_TOLERANCE = 0.3

# A new Hessian would save no step while each cuts the decrease to this fraction.
cdef double FAST_DECREASE_RATIO = 0.02

cdef enum:
    HISTORY_SIZE = 3


cdef void push_vector(double* history, const double* vector, Py_ssize_t size) noexcept:
    memmove(history + size, history, (HISTORY_SIZE - 1) * size * sizeof(double))
    copy_array(history, vector, size)


@cython.final
cdef class PathNewton(Newton):
    """Its Hessian must be dense, unless its model is solved inexactly."""

    # The last HISTORY_SIZE solutions and their gradients, the latest first.
    cdef double* points
    cdef double* gradients
    cdef double* model_gradient
    cdef double log_step
    cdef Py_ssize_t solution_count  # At equal steps in the penalty.

    def __init__(self, NewtonModel model, *stopping_rule):
        Newton.__init__(self, model, *stopping_rule)
        cdef Py_ssize_t size = self.problem.parameter_count
        self.points = self.allocate((2 * HISTORY_SIZE + 1) * size)
        self.gradients = self.points + HISTORY_SIZE * size
        self.model_gradient = self.gradients + HISTORY_SIZE * size

    def set_penalty(self, double l2, double l1, recession):
        cdef double log_step = log((l2 + l1) / (self.penalty.l2 + self.penalty.l1))
        cdef Py_ssize_t size = self.problem.parameter_count
        if not fabs(log_step / self.log_step - 1.0) < STEP_TOLERANCE:
            self.solution_count = 0
        self.solution_count = self.solution_count + 1 if self.finished else 0
        self.log_step = log_step
        push_vector(self.points, self.state.point, size)
        push_vector(self.gradients, self.state.sums + SCALAR_COUNT, size)
        Newton.set_penalty(self, l2, l1, recession)

    def iterate(self, max_iterations):
        if not self.iterations and self.can_predict() and self.take_predictor_step():
            self.iterations += 1
        else:
            Newton.iterate(self, max_iterations)

    cdef bint may_reuse_hessian(self, double decrease) noexcept:
        """Keep even a cheap Hessian, since the predictor cancels a constant error."""
        if self.solution_count and not (self.model.forcing_term or self.damping):
            if not self.state.smoothing.parameter:
                if decrease < FAST_DECREASE_RATIO * self.last_decrease:
                    return True
        return Newton.may_reuse_hessian(self, decrease)

    cdef bint can_predict(self) noexcept:
        return (
            self.solution_count >= 2
            and self.state.is_feasible
            and not (self.state.smoothing.parameter or self.damping)
        )

    cdef inline double extrapolate_change(
        self, const double* history, int order
    ) noexcept:
        """Return the next change of the entry that `history` points at."""
        cdef Py_ssize_t size = self.problem.parameter_count
        cdef double change = history[0] - history[size]
        if order == 1:
            return change
        return 2 * change - (history[size] - history[2 * size])

    cdef void write_prediction(self, int order) noexcept:
        """Extrapolate the gradient to `model_gradient`, the step to `state.step`."""
        cdef Py_ssize_t j
        for j in range(self.problem.parameter_count):
            self.state.step[j] = self.extrapolate_change(self.points + j, order)
            self.model_gradient[j] = self.gradients[j]
            self.model_gradient[j] += self.extrapolate_change(self.gradients + j, order)

    cdef solve_from_last_point(self, int order):
        """Move the predicted gradient to the last point, whose factor is stored."""
        cdef const double* matrix = (<DenseHessian?>self.hessian).matrix.start
        cdef const double* step = self.state.step
        cdef Py_ssize_t j, size = self.problem.parameter_count
        for j in range(size if order == 2 else 0):
            if (self.points[j] == 0.0) != (self.points[j + 2 * size] == 0.0):
                order = 1  # The path has a kink.
        self.write_prediction(order)
        for j in range(size):
            if step[j]:
                self.problem.kernels.add_multiple(
                    self.model_gradient, -step[j], matrix + j * size, 0, size
                )
        self.minimize_model(self.state.point, self.model_gradient, False)

    cdef solve_from_predicted_point(self, int order):
        """Start an iterative model at the predicted point, which saves iterations."""
        cdef double* point = self.state.step
        self.write_prediction(order)
        self.problem.kernels.add_multiple(
            point, 1.0, self.points, 0, self.problem.parameter_count
        )
        self.minimize_model(point, self.model_gradient, False)

    cdef bint take_predictor_step(self) except -1:
        """Return whether the predicted point is better than the last one."""
        cdef double* trial = self.model.solution
        cdef int order = min(self.solution_count, <Py_ssize_t>HISTORY_SIZE) - 1
        if self.model.forcing_term and self.hessian.cost <= 1.0:
            self.has_hessian &= self.has_constant_hessian()
        self.prepare_hessian(0.0)
        if self.model.forcing_term:
            self.solve_from_predicted_point(order)
        else:
            self.solve_from_last_point(order)
        self.state.evaluate_trial(trial, True, False)
        if not self.update_incumbent(trial, self.state.trial_sums):
            return False
        self.accept_trial(trial)
        self.finished = self.certify_gradient()
        return True
