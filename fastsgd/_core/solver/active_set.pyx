"""A primal active-set method for the Newton subproblem, with projected search.

Each iteration solves H_FF·d = -g_F over the free entries F by Cholesky's method, stops
entries at their bounds and zeros, and releases those whose derivative points inwards.
The factor is updated while few entries change, also from one subproblem to the next.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, fabs, sqrt

from fastsgd._core.arrays cimport (
    clamp,
    clear_array,
    copy_array,
    generate_start_entry,
    interpolate,
)
from fastsgd._core.layout cimport Buffer
from fastsgd._core.operations cimport KernelTable
from fastsgd._core.solver.cholesky_updates cimport append_variable, remove_variable
from fastsgd._core.solver.hessian cimport DenseHessian
from fastsgd._core.solver.penalty cimport SeparableTerms
from fastsgd._core.solver.problem cimport Problem
from fastsgd._core.solver.subproblem cimport NewtonModel
from fastsgd._core.vector cimport pad_size

# With a ridge below this fraction of every pivot, the model's decrease can be trusted.
cdef double NEGLIGIBLE_RIDGE = 1e-4
# The ridge starts just above the Hessian's rounding error, and grows tenfold until the
# factorisation succeeds.
cdef double MIN_RIDGE = 1e-13
cdef double MAX_RIDGE = 0.1
# A derivative below this fraction of its terms is rounding, and releases no constraint.
cdef double RELEASE_NOISE = 1e-14
# A smaller factorisation takes less time than acquiring the GIL can.
cdef Py_ssize_t MIN_INTERRUPTIBLE_SIZE = 200
# A projected search shortens its step by this factor: a heuristic that trades products
# with the Hessian against factorisations.
cdef double BACKTRACKING_FACTOR = 0.4
# A factorisation takes as long as about size / this many updates.
cdef Py_ssize_t SIZE_PER_UPDATE = 10
# An update must leave this fraction of its diagonal entry as the pivot. A smaller one
# may need a larger ridge.
cdef double MIN_UPDATED_PIVOT = 1e-6


@cython.final
cdef class ActiveSetSolver(NewtonModel):
    """The model adds `ridge` times the Hessian's diagonal, around `proximal_center`.

    Rounding can leave the Hessian of collinear columns slightly indefinite.
    """

    cdef const KernelTable* kernels
    cdef const double* base
    cdef const double* gradient
    cdef const double* matrix
    cdef double ridge, collinear_ridge
    cdef double data_noise  # The largest eigenvalue that rounding X can cause.
    cdef double* proximal_center
    cdef Py_ssize_t coefficient_count
    cdef SeparableTerms terms  # Of the multiplier alone, as for a weight of 0.
    cdef double solved_threshold  # That of the last solve.
    cdef Buffer memory
    cdef double* lower
    cdef double* upper
    cdef double* model_gradient  # of the model, at the solution
    cdef double* trial
    cdef double* step
    # The free entries, their Cholesky factor, and a direction over them. An entry that
    # an update has removed stays listed, and its direction is 0.
    cdef Py_ssize_t free_count, capacity
    cdef Py_ssize_t* free
    cdef Py_ssize_t* is_factorized  # By entry.
    cdef Py_ssize_t factor_version  # The Hessian's, or 0 without a factor.
    cdef double factor_l2, factor_quadratic
    cdef double* factor
    cdef double* inverse_pivots
    cdef double* direction
    cdef double* panel

    def __init__(self, DenseHessian hessian):
        cdef Problem problem = hessian.problem
        self.hessian, self.kernels = hessian, problem.kernels
        cdef Py_ssize_t c, j, index, size = problem.parameter_count
        cdef Py_ssize_t capacity = pad_size((problem.layout.dim + 1) * problem.n_scores)
        self.memory = Buffer(
            11 * size + self.kernels.get_panel_size(capacity) + capacity * capacity
        )
        cdef double* start = self.memory.start
        self.initialize(problem.penalty, size, start)
        self.model_gradient, self.free = start + size, <Py_ssize_t*>(start + 2 * size)
        self.lower, self.upper = start + 3 * size, start + 4 * size
        self.trial, self.step = start + 5 * size, start + 6 * size
        self.inverse_pivots, self.direction = start + 7 * size, start + 8 * size
        self.proximal_center, self.ridge = start + 9 * size, MIN_RIDGE
        # Columns that are collinear to float32's rounding must count as dependent.
        self.collinear_ridge = problem.data_epsilon
        self.is_factorized, self.capacity = <Py_ssize_t*>(start + 10 * size), capacity
        self.panel = start + 11 * size
        self.factor = self.panel + self.kernels.get_panel_size(capacity)
        self.matrix = hessian.matrix.start
        self.coefficient_count = problem.coefficient_count
        # The padding, and an intercept that is not fitted, stay fixed at 0.
        for c in range(problem.n_scores):
            for j in range(problem.layout.dim):
                index = problem.layout.get_index(c, j)
                self.lower[index] = self.penalty.get_lower(index)
                self.upper[index] = self.penalty.get_upper(index)
            if problem.fit_intercept:
                index = problem.coefficient_count + c
                self.lower[index], self.upper[index] = -INFINITY, INFINITY

    cdef double minimize(
        self, const double* base, const double* gradient, double accuracy, bint refine
    ) except? -1:
        cdef double decrease, ridge_term = 0.0
        cdef Py_ssize_t j, _
        self.base, self.gradient = base, gradient
        self.data_noise = self.estimate_data_noise()
        for j in range(self.size):
            self.solution[j] = clamp(base[j], self.lower[j], self.upper[j])
        with nogil:
            for _ in range(1 + refine):  # A second solve removes the ridge's bias.
                copy_array(self.proximal_center, self.solution, self.size)
                self.solve(accuracy)
        copy_array(self.proximal_center, base, self.size)
        self.terms = self.penalty.get_weighted_terms(0.0, 0.0)
        if self.penalty.constraint:  # The solution has moved to meet it.
            self.recompute_gradient()
        for j in range(self.size):
            self.trial[j] = self.model_gradient[j] - gradient[j]
        copy_array(self.model_gradient, gradient, self.size)
        decrease = -self.compute_change(base, self.solution, self.trial)
        for j in range(self.size):
            ridge_term += self.get_ridge(j) * self.step[j] * self.step[j]
        # The step's whole curvature is twice the decrease.
        self.is_ridge_dominant = ridge_term > decrease
        return decrease

    cdef double estimate_data_noise(self) noexcept:
        """Return `data_noise`; X is rounded relative to its unshifted columns."""
        cdef Problem problem = self.hessian.problem
        cdef double diagonal, largest = 0.0
        cdef double weight = self.hessian.get_diagonal(self.coefficient_count)
        cdef Py_ssize_t j
        if problem.data_epsilon <= MIN_RIDGE:
            return 0.0
        for j in range(self.coefficient_count):
            diagonal = self.hessian.get_diagonal(j)
            if diagonal:
                largest = max(largest, weight * problem.get_shift(j) ** 2 / diagonal)
        return problem.data_epsilon**2 * largest

    cdef inline double get_threshold(self, Py_ssize_t j) noexcept nogil:
        if j >= self.coefficient_count:
            return 0.0
        return self.penalty.l1 * self.penalty.get_weight(j) + self.terms.threshold

    cdef inline double get_l2(self, Py_ssize_t j) noexcept nogil:
        return self.penalty.l2 * self.penalty.get_weight(j)

    cdef inline double get_diagonal_term(self, Py_ssize_t j) noexcept nogil:
        if j >= self.coefficient_count:
            return self.get_ridge(j)
        return self.get_ridge(j) + (self.get_l2(j) + self.terms.quadratic)

    cdef inline double get_ridge(self, Py_ssize_t j) noexcept nogil:
        return self.ridge * self.matrix[j * self.size + j]

    cdef inline double compute_smooth_derivative(
        self, const double* x, Py_ssize_t j
    ) noexcept nogil:
        """Return the derivative without l1; `model_gradient` must be that at x."""
        cdef double derivative = self.model_gradient[j]
        derivative += self.get_ridge(j) * (x[j] - self.proximal_center[j])
        if j < self.coefficient_count:
            derivative += self.get_l2(j) * x[j] - self.terms.linear
            derivative += self.terms.center_weight * (x[j] - self.penalty.get_center(j))
        return derivative

    cdef void recompute_gradient(self) noexcept nogil:
        cdef Py_ssize_t j
        copy_array(self.model_gradient, self.gradient, self.size)
        for j in range(self.size):
            self.update_gradient(j, self.solution[j] - self.base[j])

    cdef inline void update_gradient(self, Py_ssize_t j, double step) noexcept nogil:
        if step != 0.0:
            self.kernels.add_multiple(
                self.model_gradient, step, self.matrix + j * self.size, 0, self.size
            )

    cdef double compute_change(
        self, const double* x, const double* end, const double* products
    ) noexcept nogil:
        """Return model(end) - model(x); `model_gradient` must be that at x.

        `products` is the Hessian times end - x, or NULL.
        """
        cdef Py_ssize_t j
        cdef double product, derivative, change = 0.0
        for j in range(self.size):
            self.step[j] = end[j] - x[j]
        for j in range(self.size):
            if self.step[j] != 0.0:
                product = products[j] if products else self.kernels.compute_dot(
                    self.matrix + j * self.size, self.step, self.size
                )
                product += self.get_diagonal_term(j) * self.step[j]
                derivative = self.compute_smooth_derivative(x, j)
                change += self.step[j] * (derivative + 0.5 * product)
                change += self.get_threshold(j) * (fabs(end[j]) - fabs(x[j]))
        return change

    cdef inline bint is_free(self, const double* x, Py_ssize_t j) noexcept nogil:
        return (
            self.lower[j] < x[j] < self.upper[j] and (x[j] or not self.get_threshold(j))
        )

    cdef bint release_constraints(self) noexcept nogil:
        """Take a coordinate step on each fixed entry, and return whether any moved."""
        cdef double* x = self.solution
        cdef Py_ssize_t j
        cdef double curvature, derivative, argument, value, noise = 0.0
        cdef bint has_moved = False
        for j in range(self.size):
            noise += self.matrix[j * self.size + j] * (x[j] - self.base[j]) ** 2
        for j in range(self.size):
            curvature = self.matrix[j * self.size + j] + self.get_diagonal_term(j)
            if self.is_free(x, j) and curvature > 0.0 or self.lower[j] == self.upper[j]:
                continue
            derivative = self.compute_smooth_derivative(x, j)
            argument = curvature * x[j] - derivative
            argument -= clamp(argument, -self.get_threshold(j), self.get_threshold(j))
            if curvature == 0.0 and derivative == 0.0 == self.get_threshold(j):
                continue
            value = clamp(
                argument / max(curvature, 1e-100), self.lower[j], self.upper[j]
            )
            if value != x[j] and (
                curvature == 0.0
                or fabs(argument - curvature * x[j])
                > RELEASE_NOISE * (sqrt(noise * curvature) + fabs(self.gradient[j]))
            ):
                self.update_gradient(j, value - x[j])
                x[j], has_moved = value, True
        return has_moved

    cdef bint has_factor(self) noexcept nogil:
        return (
            self.factor_version == self.hessian.version
            and self.factor_l2 == self.penalty.l2
            and self.factor_quadratic == self.terms.quadratic
        )

    cdef bint update_factor(self) noexcept nogil:
        """Return whether updates have matched the factor to the free entries."""
        cdef Py_ssize_t a, j, change_count = 0, size = 0
        cdef const double* row
        cdef double diagonal
        for j in range(self.size):
            size += self.is_free(self.solution, j)
            change_count += self.is_free(self.solution, j) != self.is_factorized[j]
        if change_count * SIZE_PER_UPDATE > size or 4 * self.free_count > 5 * size:
            return False
        for a in reversed(range(self.free_count)):  # A later copy is the current one.
            j = self.free[a]
            if self.is_factorized[j] and not self.is_free(self.solution, j):
                self.is_factorized[j] = False
                remove_variable(
                    self.kernels, self.factor, self.free_count, self.inverse_pivots, a
                )
        for j in range(self.size):
            if self.is_factorized[j] or not self.is_free(self.solution, j):
                continue
            row, size = self.matrix + j * self.size, self.free_count
            diagonal = row[j] + self.get_diagonal_term(j)
            for a in range(pad_size(size)):
                self.direction[a] = row[self.free[a]] if a < size else 0.0
            if size == self.capacity or not append_variable(
                self.kernels,
                self.factor,
                size,
                self.inverse_pivots,
                self.direction,
                diagonal,
                MIN_UPDATED_PIVOT * diagonal,
            ):
                return False
            self.free[size], self.is_factorized[j], self.free_count = j, True, size + 1
        return True

    cdef bint compute_factor(self) noexcept nogil:
        cdef Py_ssize_t a, b, pitch, size = 0
        cdef const double* row
        for a in range(self.size):
            self.free[size], self.is_factorized[a] = a, self.is_free(self.solution, a)
            size += self.is_factorized[a]
        self.free_count, pitch = size, pad_size(size)
        self.factor_version = self.hessian.version
        self.factor_l2, self.factor_quadratic = self.penalty.l2, self.terms.quadratic
        clear_array(self.factor, pitch * pitch)
        for a in range(size):
            row = self.matrix + self.free[a] * self.size
            for b in range(a, size):
                self.factor[a * pitch + b] = row[self.free[b]]
            self.factor[a * pitch + a] += self.get_diagonal_term(self.free[a])
        return self.kernels.factorize(
            self.factor, size, 0.5 * self.ridge, False, self.inverse_pivots, self.panel
        )

    cdef int factorize(self) except -1 nogil:
        cdef Py_ssize_t a
        cdef double inverse, ridge_fraction
        if not (self.has_factor() and self.update_factor() or self.compute_factor()):
            self.factor_version = 0
            if self.ridge < MAX_RIDGE:
                self.ridge = max(10 * self.ridge, self.collinear_ridge)
                return self.factorize()
        if self.ridge < self.collinear_ridge and self.has_rounded_dependence():
            self.ridge, self.factor_version = self.collinear_ridge, 0
            return self.factorize()
        self.is_ridge_negligible = True
        for a in range(self.free_count):
            inverse = self.inverse_pivots[a]
            ridge_fraction = self.get_ridge(self.free[a]) * inverse * inverse
            self.is_ridge_negligible &= ridge_fraction < NEGLIGIBLE_RIDGE
        if self.free_count > MIN_INTERRUPTIBLE_SIZE:
            with gil:
                PyErr_CheckSignals()
        return 0

    cdef bint has_rounded_dependence(self) noexcept nogil:
        """Test by inverse iteration for an eigenvalue within the rounding of X."""
        cdef double* x = self.direction
        cdef double square = 1.0, scale
        cdef Py_ssize_t a, _
        for a in range(self.free_count):
            x[a] = generate_start_entry(a)
        for _ in range(2):
            for a in range(self.free_count):
                scale = self.matrix[self.free[a] * (self.size + 1)]
                x[a] *= sqrt(scale / square)
            self.solve_free_system()
            square = 0.0
            for a in range(self.free_count):
                x[a] *= sqrt(self.matrix[self.free[a] * (self.size + 1)])
                square += x[a] * x[a]
        return sqrt(square) * max(100 * self.ridge, self.data_noise) > 1.0

    cdef void solve_free_system(self) noexcept nogil:
        cdef Py_ssize_t a
        for a in range(self.free_count, pad_size(self.free_count)):
            self.direction[a] = 0.0
        self.kernels.solve_factorized(
            self.factor, self.free_count, self.inverse_pivots, self.direction
        )

    cdef inline double get_blocking_bound(
        self, Py_ssize_t j, double direction
    ) noexcept nogil:
        """Return the bound or the zero that free entry j meets in this direction."""
        cdef double stop = self.upper[j] if direction > 0.0 else self.lower[j]
        if self.get_threshold(j) and self.solution[j] * direction < 0.0:
            return min(stop, 0.0) if direction > 0.0 else max(stop, 0.0)
        return stop

    cdef void take_projected_step(self, double length, double* out) noexcept nogil:
        """Write the point at `length` along the direction, clipped at each bound."""
        cdef Py_ssize_t a, j
        cdef double stop, x
        if out != self.solution:
            copy_array(out, self.solution, self.size)
        for a in range(self.free_count):
            j, x = self.free[a], self.solution[self.free[a]]
            stop = self.get_blocking_bound(j, self.direction[a])
            if self.direction[a] and (stop - x) / self.direction[a] <= length:
                out[j] = stop
            else:
                out[j] = interpolate(x, x + length * self.direction[a], 1.0)
                out[j] = clamp(out[j], self.lower[j], self.upper[j])

    cdef bint step_free_entries(self) noexcept nogil:
        """Take a Newton step on the free entries; return whether none was blocked."""
        cdef const double* x = self.solution
        cdef Py_ssize_t a, j
        cdef double distance, blocked_change, length = 1.0, blocking_length = 1.0
        for a in range(self.free_count):
            j = self.free[a]
            self.direction[a] = -self.compute_smooth_derivative(x, j)
            self.direction[a] -= (
                self.get_threshold(j) if x[j] > 0.0 else -self.get_threshold(j)
            )
        self.solve_free_system()
        for a in range(self.free_count):
            j = self.free[a]
            if self.direction[a]:
                distance = self.get_blocking_bound(j, self.direction[a]) - x[j]
                blocking_length = min(blocking_length, distance / self.direction[a])
        if blocking_length < 1.0:
            # A longer step activates many constraints at once, if it is no worse.
            self.take_projected_step(blocking_length, self.trial)
            blocked_change = self.compute_change(x, self.trial, NULL)
            while length > blocking_length:
                self.take_projected_step(length, self.trial)
                if self.compute_change(x, self.trial, NULL) < blocked_change:
                    break
                length = min(BACKTRACKING_FACTOR * length, 100 * blocking_length)
                length = max(blocking_length, length)
        self.take_projected_step(length, self.solution)
        self.recompute_gradient()
        return blocking_length == 1.0

    cdef int solve_for_multiplier(self, double multiplier) except -1 nogil:
        cdef Py_ssize_t a, _
        cdef double previous_threshold = self.solved_threshold
        self.terms = self.penalty.get_weighted_terms(multiplier, 0.0)
        self.solved_threshold = self.penalty.get_terms(multiplier).threshold
        self.recompute_gradient()
        # After a lower l1, a step on the free entries removes most of the violations.
        if self.solved_threshold >= previous_threshold:
            self.release_constraints()
        for _ in range(100 + 3 * self.size):
            self.factorize()
            if self.step_free_entries() and not self.release_constraints():
                break
        if not self.penalty.constraint:
            return 0
        self.gradient_size = 1e-300
        for a in range(self.coefficient_count):
            self.gradient_size = max(self.gradient_size, fabs(self.model_gradient[a]))
        clear_array(self.step, self.size)
        for a in range(self.free_count):
            if self.free[a] < self.coefficient_count:
                self.step[a] = self.penalty.get_normal(self.solution, self.free[a])
            self.direction[a] = self.step[a]
        self.solve_free_system()
        self.constraint_sensitivity = self.kernels.compute_dot(
            self.step, self.direction, pad_size(self.free_count)
        )
        return 0
