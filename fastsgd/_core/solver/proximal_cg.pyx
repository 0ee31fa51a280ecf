"""Proximal conjugate gradients for the Newton subproblem, from Hessian products.

    x ← prox(x + β·(the last step) - α·D⁻¹·g)

for the model's gradient g and the Hessian's diagonal D. α and β are those of conjugate
gradients, which the method equals while no bound or zero is met or left. It stops once
the recent gains are below the forcing term times their total.
"""

cimport cython
from libc.math cimport fabs, sqrt

from fastsgd._core.arrays cimport clear_array, compute_dot, copy_array, interpolate
from fastsgd._core.layout cimport Buffer
from fastsgd._core.operations cimport SCALAR_COUNT
from fastsgd._core.solver.hessian cimport HessianOperator
from fastsgd._core.solver.penalty cimport Penalty
from fastsgd._core.solver.problem cimport Problem
from fastsgd._core.solver.subproblem cimport DiagonalProxSolver, NewtonModel


cdef enum:
    MAX_ITERATIONS = 200  # Beyond this, a new Hessian gains more.


# Heuristics that trade Hessian products against the accuracy of a step.
cdef double INITIAL_FORCING_TERM = 0.3
cdef double FULL_STEP_FRACTION = 0.7  # A larger optimal fraction is rounded up to 1.
# Below this relative determinant, the two search directions count as parallel.
cdef double MIN_DETERMINANT = 1e-10
# Limits the step along a direction without curvature.
cdef double MAX_STEP_LENGTH = 1e6
# A combined product is reused if its step has this relative squared error at most.
cdef double MAX_COMBINATION_ERROR = 1e-14


cdef struct SearchDirection:
    double* step
    double* product  # with the Hessian; preceded by SCALAR_COUNT spare entries


@cython.final
cdef class ProximalCgSolver(NewtonModel):
    cdef Problem problem
    cdef HessianOperator operator
    cdef DiagonalProxSolver prox_solver
    cdef Buffer memory
    cdef double* model_gradient  # at the solution
    cdef double* prox_input
    cdef double* proximal_weights
    cdef SearchDirection gradient_step, last_step, momentum_step
    cdef double length

    def __init__(self, HessianOperator operator):
        cdef Problem problem = operator.problem
        self.hessian = operator
        cdef Py_ssize_t size = SCALAR_COUNT + problem.parameter_count
        self.problem, self.operator = problem, operator
        self.memory, self.prox_solver = Buffer(11 * size), DiagonalProxSolver()
        cdef double* start = self.memory.start + SCALAR_COUNT
        self.penalty = problem.penalty
        self.size = problem.parameter_count
        self.solution = start
        self.model_gradient, self.prox_input = start + size, start + 2 * size
        self.proximal_weights = start + 3 * size
        self.gradient_step = SearchDirection(start + 4 * size, start + 5 * size)
        self.last_step = SearchDirection(start + 6 * size, start + 7 * size)
        self.momentum_step = SearchDirection(start + 8 * size, start + 9 * size)
        self.prox_solver.initialize(
            self.penalty, problem.coefficient_count, start + 10 * size
        )
        self.prox_solver.prox_input = self.prox_input
        self.prox_solver.proximal_weights = self.proximal_weights
        self.length, self.forcing_term = 1.0, INITIAL_FORCING_TERM

    cdef double minimize(
        self, const double* base, const double* gradient, double accuracy, bint _refine
    ) except? -1:
        cdef double total_gain = 0.0, recent_gain = 0.0, gain, decrease = 0.0
        cdef Py_ssize_t steps
        copy_array(self.solution, base, self.size)
        copy_array(self.model_gradient, gradient, self.size)
        if not self.penalty.contains(base):
            self.propose_step(&self.gradient_step, 1e-3, 0.0, accuracy)
            self.multiply_hessian(&self.gradient_step)
            decrease = -self.bound_change(&self.gradient_step, 1.0)
            self.take_step(&self.gradient_step, 1.0)
        clear_array(self.last_step.step, self.size)
        clear_array(self.last_step.product, self.size)
        for steps in range(1, MAX_ITERATIONS):
            gain = self.iterate(accuracy)
            total_gain += gain
            recent_gain = max(gain, 0.5 * recent_gain)
            if (
                not gain > 1e-12 * accuracy
                or steps * recent_gain < self.forcing_term * total_gain
            ):
                break
        return decrease + total_gain

    cdef propose_step(
        self,
        SearchDirection* direction,
        double length,
        double momentum,
        double accuracy,
    ):
        """Write the proximal step, and leave its end in `prox_solver.solution`."""
        cdef const double* x = self.solution
        cdef double* end = self.prox_solver.solution
        cdef double metric, l2
        cdef Py_ssize_t j, size = self.problem.coefficient_count
        for j in range(self.size):
            l2 = self.penalty.l2 * self.penalty.get_weight(j) if j < size else 0.0
            metric = (self.operator.get_diagonal(j) + l2) / length
            self.proximal_weights[j] = metric - l2
            self.prox_input[j] = self.proximal_weights[j] * x[j]
            self.prox_input[j] -= self.model_gradient[j]
            self.prox_input[j] += metric * momentum * self.last_step.step[j]
        self.prox_solver.solve(accuracy)
        self.multiplier = self.prox_solver.multiplier
        for j in range(size, size + self.problem.n_scores * self.problem.fit_intercept):
            end[j] = self.prox_input[j] / self.proximal_weights[j]
        for j in range(self.size):
            direction.step[j] = end[j] - x[j]

    cdef multiply_hessian(self, SearchDirection* direction):
        self.problem.multiply_hessian(
            self.operator.weights.start,
            self.operator.damping,
            direction.step,
            direction.product - SCALAR_COUNT,
        )

    cdef double compute_curvature(
        self, const SearchDirection* a, const SearchDirection* b, double multiplier
    ) noexcept:
        return (
            compute_dot(a.step, b.product, self.size)
            + self.multiply_quadratic_terms(a.step, b.step, multiplier)
        )

    cdef double multiply_quadratic_terms(
        self, const double* a, const double* b, double multiplier
    ) noexcept:
        """Return Σ quadratic·a·b over the coefficients."""
        cdef Penalty penalty = self.penalty
        cdef Py_ssize_t j
        cdef double quadratic, total = 0.0
        if not penalty.weights:
            total = compute_dot(a, b, penalty.size)
            return penalty.get_terms(multiplier).quadratic * total
        for j in range(penalty.size):
            quadratic = penalty.get_coefficient_terms(multiplier, j).quadratic
            total += quadratic * a[j] * b[j]
        return total

    cdef double compute_norm_change(self, const double* step) noexcept:
        """Return how a step from the solution changes the term that l1 multiplies."""
        cdef Penalty penalty = self.penalty
        cdef const double* x = self.solution
        cdef double square_change, end_square, norms, change = 0.0
        cdef Py_ssize_t g, j, start
        for j in range(0 if penalty.group_count else penalty.size):
            change += penalty.get_weight(j) * (fabs(x[j] + step[j]) - fabs(x[j]))
        for g in range(penalty.group_count):
            square_change, end_square, start = 0.0, 0.0, penalty.group_starts[g]
            for j in penalty.group_members[start:penalty.group_starts[g + 1]]:
                square_change += step[j] * (2 * x[j] + step[j])
                end_square += (x[j] + step[j]) ** 2
            if square_change:
                norms = penalty.compute_group_norm(x, g) + sqrt(end_square)
                change += penalty.group_weights[g] * square_change / norms
        return change

    cdef double bound_change(
        self, const SearchDirection* direction, double fraction
    ) noexcept:
        """Bound how the objective changes over this fraction of the step, up to all."""
        cdef const double* x = self.solution
        cdef const double* step = direction.step
        cdef double derivative = compute_dot(self.model_gradient, step, self.size)
        cdef double curvature = self.compute_curvature(direction, direction, 0.0)
        derivative += self.multiply_quadratic_terms(x, step, 0.0)
        if self.penalty.l1:
            derivative += self.penalty.l1 * self.compute_norm_change(step)
        return fraction * (derivative + 0.5 * fraction * curvature)

    cdef double choose_fraction(self, const SearchDirection* direction) noexcept:
        """Prefer the full step, at whose end zeros and bounds are exact."""
        cdef double curvature = self.compute_curvature(direction, direction, 0.0)
        cdef double fraction = 0.5 - self.bound_change(direction, 1.0) / curvature
        if fraction > FULL_STEP_FRACTION:
            return 1.0
        return fraction if fraction > 0.0 else 0.0

    cdef void take_step(
        self, const SearchDirection* direction, double fraction
    ) noexcept:
        """Take this fraction of the step, which must be the last that was proposed."""
        cdef double* x = self.solution
        cdef const double* end = self.prox_solver.solution
        cdef Py_ssize_t j
        for j in range(self.size):
            x[j] = end[j] if fraction == 1.0 else interpolate(x[j], end[j], fraction)
            self.last_step.step[j] = fraction * direction.step[j]
            self.last_step.product[j] = fraction * direction.product[j]
            self.model_gradient[j] += self.last_step.product[j]

    cdef void compute_conjugate_weights(self, double* scale, double* momentum) noexcept:
        """Combine the gradient step and the last step optimally for a smooth model."""
        cdef const SearchDirection* first = &self.gradient_step
        cdef const SearchDirection* last = &self.last_step
        cdef double multiplier = self.multiplier
        cdef double term, first_term = 0.0, last_term = 0.0
        cdef Py_ssize_t j, size = self.problem.coefficient_count
        for j in range(self.size):
            term = self.proximal_weights[j]
            if j < size:
                term += self.penalty.get_coefficient_terms(multiplier, j).quadratic
            term *= first.step[j]
            first_term += term * first.step[j]
            last_term += term * last.step[j]
        # Solve [[a, b], [b, c]]·(scale, momentum) = (first_term, last_term).
        cdef double a = self.compute_curvature(first, first, multiplier)
        cdef double b = self.compute_curvature(first, last, multiplier)
        cdef double c = self.compute_curvature(last, last, multiplier)
        cdef double determinant = a * c - b * b
        scale[0] = (first_term * c - last_term * b) / determinant
        momentum[0] = (last_term * a - first_term * b) / determinant
        if not (determinant > MIN_DETERMINANT * a * c and scale[0] > 0.0):
            scale[0], momentum[0] = first_term / a, 0.0
        if not scale[0] * self.length < MAX_STEP_LENGTH:
            scale[0] = MAX_STEP_LENGTH / self.length

    cdef bint combine_products(self, double scale, double momentum) noexcept:
        """Write the momentum step's product, if it is still this combination."""
        cdef const double* step = self.momentum_step.step
        cdef double difference, diagonal, error = 0.0, size = 0.0
        cdef Py_ssize_t j
        for j in range(self.size):
            diagonal = self.operator.get_diagonal(j)
            difference = scale * self.gradient_step.step[j]
            difference += momentum * self.last_step.step[j]
            difference -= step[j]
            error += diagonal * difference * difference
            size += diagonal * step[j] * step[j]
            self.momentum_step.product[j] = scale * self.gradient_step.product[j]
            self.momentum_step.product[j] += momentum * self.last_step.product[j]
        return error <= MAX_COMBINATION_ERROR * size

    cdef double iterate(self, double accuracy) except? -1:
        """Take one step, and return what it gains."""
        cdef double scale, momentum, fraction, gain, gradient_fraction, gradient_gain
        self.propose_step(&self.gradient_step, self.length, 0.0, accuracy)
        self.multiply_hessian(&self.gradient_step)
        gradient_fraction = self.choose_fraction(&self.gradient_step)
        gradient_gain = -self.bound_change(&self.gradient_step, gradient_fraction)
        if not gradient_gain > 0.0:
            return 0.0
        self.compute_conjugate_weights(&scale, &momentum)
        self.propose_step(&self.momentum_step, scale * self.length, momentum, accuracy)
        if not self.combine_products(scale, momentum):
            self.multiply_hessian(&self.momentum_step)
        fraction = self.choose_fraction(&self.momentum_step)
        gain = -self.bound_change(&self.momentum_step, fraction)
        if gain >= 0.5 * gradient_gain:
            self.take_step(&self.momentum_step, fraction)
            self.length *= scale * fraction
            return gain
        self.propose_step(&self.gradient_step, self.length, 0.0, accuracy)
        self.take_step(&self.gradient_step, gradient_fraction)
        self.length *= gradient_fraction
        return gradient_gain
