"""The method of active_set.pyx in double-double arithmetic, which needs no ridge.

Where the Hessian is singular, it descends along null vectors instead.
"""

from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, fabs, isfinite

from fastsgd._core.arrays cimport clamp, clear_array, copy_array
from fastsgd._core.extended cimport (
    Extended,
    ExtendedArray,
    add_extended,
    add_to_element,
    advance_array,
    extend_scalar,
    get_element,
    multiply_extended,
    negate,
    round_scalar,
    scale_extended,
    set_element,
    subtract_extended,
)
from fastsgd._core.layout cimport Buffer
from fastsgd._core.solver.cholesky cimport CholeskyFactor
from fastsgd._core.solver.hessian cimport ExtendedHessian
from fastsgd._core.solver.penalty cimport BALL, L1_BALL, SIMPLEX, SeparableTerms
from fastsgd._core.solver.problem cimport Problem
from fastsgd._core.solver.subproblem cimport NewtonModel
from fastsgd._core.vector cimport splat


cdef enum:
    MAX_RELEASES = 3  # of one entry in one solve, so that rounding cannot cycle


# A derivative below this fraction of its terms is rounding.
cdef double EXTENDED_NOISE = 1e-29
# Along a null vector, a penalty's derivative below this fraction of its terms is
# rounding.
cdef double NULL_DERIVATIVE_NOISE = 1e-9


cdef class ExtendedActiveSetSolver(NewtonModel):
    """Arrays other than `solution` are indexed like the matrix's rows."""

    def __init__(self, ExtendedHessian hessian):
        cdef Problem problem = hessian.problem
        self.hessian = hessian
        cdef Py_ssize_t i, j, pitch = hessian.matrix.pitch
        self.problem, self.matrix = problem, hessian.matrix
        self.factor = CholeskyFactor(problem, self.matrix.size)
        self.memory = Buffer(
            2 * problem.parameter_count + (11 + sizeof(Entry) // 8) * pitch
        )
        cdef double* start = self.memory.start + 2 * problem.parameter_count
        self.initialize(problem.penalty, 2 * problem.parameter_count, self.memory.start)
        self.gradient = ExtendedArray(start, start + 5 * pitch)
        self.point = advance_array(self.gradient, pitch)
        self.model_gradient = advance_array(self.gradient, 2 * pitch)
        self.direction = advance_array(self.gradient, 3 * pitch)
        self.sensitivity_direction = advance_array(self.gradient, 4 * pitch)
        self.free = <Py_ssize_t*>(start + 10 * pitch)
        self.entries = <Entry*>(start + 11 * pitch)
        for i in range(self.matrix.size):
            j = self.matrix.coordinates[i]
            if j < problem.coefficient_count:
                self.entries[i].lower = self.penalty.get_lower(j)
                self.entries[i].upper = self.penalty.get_upper(j)
                self.entries[i].weight = self.penalty.get_weight(j)
            elif problem.fit_intercept:
                self.entries[i].lower, self.entries[i].upper = -INFINITY, INFINITY

    cdef double minimize(
        self, const double* base, const double* gradient, double accuracy, bint _refine
    ) except? -1:
        self.base = self.split_point(base)
        self.load_gradient(gradient, self.gradient)
        self.load_point(base)
        with nogil:
            self.solve(accuracy)
        self.load_point(self.solution)
        self.trial_multiplier = self.multiplier
        cdef double decrease = self.compute_decrease()
        if decrease < -1e8 * accuracy and self.trusts_null_vectors:
            self.trusts_null_vectors = False
            if self.penalty.contains(base):
                return self.minimize(base, gradient, accuracy, False)
        return decrease

    cdef ExtendedArray split_point(self, const double* point) noexcept nogil:
        return ExtendedArray(
            <double*>point, <double*>point + self.problem.parameter_count
        )

    cdef void interpolate_points(
        self, const double* start, const double* end, double fraction, double* out
    ) noexcept nogil:
        cdef Extended first, move
        cdef Py_ssize_t j
        for j in range(self.problem.parameter_count):
            first = get_element(self.split_point(start), j)
            move = subtract_extended(get_element(self.split_point(end), j), first)
            move = scale_extended(move, splat(fraction))
            set_element(self.split_point(out), j, add_extended(first, move))

    cdef void restore_feasibility(self) noexcept nogil:
        # `round_point` repairs a smaller violation, without moving the scores.
        if not self.penalty.contains(self.solution):
            self.penalty.restore_feasibility(self.solution)

    cdef void load_gradient(self, const double* gradient, ExtendedArray out) noexcept:
        """Gather an operation's gradient, whose low parts follow the scalar sums."""
        cdef Py_ssize_t i, j, low_offset = self.problem.get_sums_size() // 2
        for i in range(self.matrix.size):
            j = self.matrix.coordinates[i]
            out.high[i], out.low[i] = gradient[j], gradient[low_offset + j]

    cdef void load_point(self, const double* point) noexcept:
        cdef Py_ssize_t i, j
        for i in range(self.matrix.size):
            j = self.matrix.coordinates[i]
            self.set_clamped(i, get_element(self.split_point(point), j))

    cdef void write_point(self, double* point) noexcept nogil:
        cdef Py_ssize_t i, j
        for i in range(self.matrix.size):
            j = self.matrix.coordinates[i]
            set_element(self.split_point(point), j, get_element(self.point, i))

    cdef void set_clamped(self, Py_ssize_t i, Extended value) noexcept nogil:
        cdef const Entry* entry = self.entries + i
        set_element(self.point, i, value)
        if self.get_distance(i, entry.lower) > 0.0:
            set_element(self.point, i, extend_scalar(entry.lower))
        elif self.get_distance(i, entry.upper) < 0.0:
            set_element(self.point, i, extend_scalar(entry.upper))

    cdef double get_distance(self, Py_ssize_t i, double end) noexcept nogil:
        return (end - self.point.high[i]) - self.point.low[i]

    cdef SeparableTerms get_terms(self, Py_ssize_t i) noexcept nogil:
        """Return entry i's terms, which are 0 for an intercept."""
        cdef double multiplier = self.trial_multiplier * (i >= self.problem.n_scores)
        return self.penalty.get_weighted_terms(multiplier, self.entries[i].weight)

    cdef double get_threshold(self, Py_ssize_t i) noexcept nogil:
        return self.get_terms(i).threshold

    cdef double compute_penalty_derivative(self, Py_ssize_t i) noexcept nogil:
        """Return the penalty's derivative, with l1's for a free entry."""
        cdef double x = self.point.high[i]
        if i < self.problem.n_scores:
            return 0.0
        cdef SeparableTerms terms = self.get_terms(i)
        cdef double derivative = self.penalty.l2 * self.entries[i].weight * x
        derivative -= terms.linear
        derivative += terms.center_weight * (
            x - self.penalty.get_center(self.matrix.coordinates[i])
        )
        if self.entries[i].is_free:
            derivative += terms.threshold * self.entries[i].sign
        return derivative

    cdef Extended get_step(self, Py_ssize_t i) noexcept nogil:
        cdef Extended base = get_element(self.base, self.matrix.coordinates[i])
        return subtract_extended(get_element(self.point, i), base)

    cdef void add_hessian_row(self, Py_ssize_t i, Extended factor) noexcept nogil:
        cdef ExtendedArray row = advance_array(
            self.matrix.entries, i * self.matrix.pitch
        )
        if round_scalar(factor) != 0.0:
            self.factor.add_multiple(
                self.model_gradient, factor, row, 0, self.matrix.size
            )

    cdef void recompute_gradient(self) noexcept nogil:
        """Write the gradient of the loss's model at `point`."""
        cdef Py_ssize_t i
        for i in range(self.matrix.size):
            set_element(self.model_gradient, i, get_element(self.gradient, i))
        for i in range(self.matrix.size):
            self.add_hessian_row(i, self.get_step(i))

    cdef double compute_decrease(self) noexcept:
        cdef Extended move, derivative, change = extend_scalar(0.0)
        cdef double end, start, step, l2, penalty = 0.0
        cdef Py_ssize_t i
        self.recompute_gradient()
        for i in range(self.matrix.size):
            move = self.get_step(i)
            derivative = get_element(self.gradient, i)
            derivative = add_extended(derivative, get_element(self.model_gradient, i))
            change = add_extended(change, multiply_extended(move, derivative))
            if i < self.problem.n_scores:
                continue
            end, step = self.point.high[i], round_scalar(move)
            start = self.base.high[self.matrix.coordinates[i]]
            l2 = self.penalty.l2 * self.entries[i].weight
            penalty += 0.5 * l2 * step * (end + start) + self.compute_l1_change(i)
        return -(0.5 * round_scalar(change) + penalty)

    cdef double compute_l1_change(self, Py_ssize_t i) noexcept nogil:
        cdef double start = self.base.high[self.matrix.coordinates[i]]
        cdef double change = fabs(self.point.high[i]) - fabs(start)
        if self.point.high[i] * start > 0.0:
            change = round_scalar(self.get_step(i)) * self.get_sign(i)
        return self.penalty.l1 * self.entries[i].weight * change

    cdef int factorize(self) except -1 nogil:
        cdef Py_ssize_t i, count = 0
        for i in range(self.matrix.size):
            self.free[count] = i
            count += self.entries[i].is_free
        self.factor.load_matrix(
            self.matrix.entries, self.matrix.pitch, self.free, count
        )
        self.add_penalty_hessian()
        return self.factor.factorize_extended(self.matrix.resolution)

    cdef void add_penalty_hessian(self) noexcept nogil:
        cdef Py_ssize_t a
        cdef Extended quadratic
        for a in range(self.factor.size):
            quadratic = extend_scalar(self.get_terms(self.free[a]).quadratic)
            add_to_element(self.factor.get_row(a), a, quadratic)

    cdef Extended compute_derivative(self, Py_ssize_t i) noexcept nogil:
        """Return the derivative of the model and the penalty, from `model_gradient`."""
        cdef Extended derivative = extend_scalar(self.compute_penalty_derivative(i))
        return add_extended(derivative, get_element(self.model_gradient, i))

    cdef void solve_direction(self) noexcept nogil:
        """Write the Newton step on the free entries, from `model_gradient`."""
        cdef Py_ssize_t a
        cdef Extended derivative
        for a in range(self.factor.size):
            derivative = self.compute_derivative(self.free[a])
            set_element(self.direction, a, negate(derivative))
        self.factor.solve(self.direction)

    cdef double get_blocking_bound(self, Py_ssize_t i, double direction) noexcept nogil:
        """Return the bound or the zero that free entry i meets in this direction."""
        cdef const Entry* entry = self.entries + i
        cdef double stop = entry.upper if direction > 0.0 else entry.lower
        if self.get_threshold(i) and entry.sign * direction < 0.0:
            return min(stop, 0.0) if direction > 0.0 else max(stop, 0.0)
        return stop

    cdef bint move_free_entries(
        self, ExtendedArray direction, double length
    ) noexcept nogil:
        """Move by at most `length`, and return whether an entry was blocked."""
        cdef Py_ssize_t a, i
        cdef double step, stop
        cdef bint is_blocked = False
        for a in range(self.factor.size):
            i, step = self.free[a], direction.high[a]
            if step:
                stop = self.get_blocking_bound(i, step)
                length = min(length, self.get_distance(i, stop) / step)
        for a in range(self.factor.size if isfinite(length) else 0):
            i, step = self.free[a], direction.high[a]
            stop = self.get_blocking_bound(i, step)
            if step and self.get_distance(i, stop) / step <= length:
                set_element(self.point, i, extend_scalar(stop))
                self.entries[i].is_free, is_blocked = False, True
            else:
                add_to_element(
                    self.point,
                    i,
                    scale_extended(get_element(direction, a), splat(length)),
                )
        return is_blocked

    cdef bint take_step(self) noexcept nogil:
        """Move along `direction`, and return whether the free entries need another."""
        return (
            self.move_free_entries(self.direction, 1.0)
            or self.move_along_null_vectors()
        )

    cdef bint move_along_null_vectors(self) noexcept nogil:
        """Descend where the Hessian is singular; return whether it was blocked."""
        cdef ExtendedArray t = self.factor.null_vector
        cdef Extended loss_derivative
        cdef double term, derivative, size, noise, curvature, hidden_curvature, length
        cdef Py_ssize_t a, b, i
        for b in range(self.factor.size):
            if not self.factor.is_dependent(b):
                continue
            hidden_curvature = self.factor.compute_null_vector(b)
            hidden_curvature *= self.matrix.resolution
            loss_derivative = extend_scalar(0.0)
            derivative = size = noise = curvature = 0.0
            for a in range(b + 1):
                i = self.free[a]
                term = t.high[a] * self.compute_penalty_derivative(i)
                # Among unpenalised entries, the rounding of t would be the only term.
                if self.penalty.weights and (
                    fabs(t.high[a]) * self.factor.norms[a] < hidden_curvature
                ):
                    term = 0.0
                derivative, size = derivative + term, size + fabs(term)
                curvature += self.get_terms(i).quadratic * t.high[a] ** 2
                loss_derivative = add_extended(
                    loss_derivative,
                    multiply_extended(get_element(t, a), get_element(self.gradient, i)),
                )
                noise += fabs(t.high[a]) * self.scales[self.matrix.coordinates[i]]
            if fabs(round_scalar(loss_derivative)) > self.gradient_noise * noise:
                # The direction moves rows without curvature; the line search decides.
                derivative += round_scalar(loss_derivative)
                curvature += hidden_curvature * hidden_curvature
            elif not (
                self.trusts_null_vectors
                and fabs(derivative) > NULL_DERIVATIVE_NOISE * size
            ):
                continue
            for a in range(b + 1 if derivative > 0.0 else 0):
                set_element(t, a, negate(get_element(t, a)))
            length = fabs(derivative) / curvature
            if self.penalty.constraint:  # Far enough to bracket the multiplier.
                length = min(length, 4 * self.compute_set_size() / fabs(t.high[b]))
            if self.move_free_entries(t, length):
                return True
        return False

    cdef double compute_set_size(self) noexcept nogil:
        cdef double size = fabs(self.penalty.constraint_bound)
        cdef Py_ssize_t j
        for j in range(self.problem.coefficient_count):
            size += fabs(self.base.high[j])
        return size

    cdef bint release_constraints(self) noexcept nogil:
        """Free each entry whose derivative points inwards; return whether any does."""
        cdef Entry* entry
        cdef const double* row
        cdef double derivative, penalty, noise, sign, side
        cdef Py_ssize_t i, j
        cdef bint is_released = False
        for i in range(self.matrix.size):
            entry = self.entries + i
            if entry.is_free or entry.release_count == MAX_RELEASES:
                continue
            row = self.matrix.entries.high + i * self.matrix.pitch
            noise = fabs(self.gradient.high[i])
            for j in range(self.matrix.size):
                noise += fabs(row[j] * round_scalar(self.get_step(j)))
            penalty = self.compute_penalty_derivative(i)
            derivative = self.model_gradient.high[i] + penalty
            derivative += self.model_gradient.low[i]
            side = -1.0 if derivative > 0.0 else 1.0
            sign = side if self.point.high[i] == 0.0 else self.get_sign(i)
            if self.get_distance(i, entry.upper if side > 0.0 else entry.lower) == 0.0:
                continue
            # Away from 0, l1 can outweigh a weaker derivative.
            if -side * (derivative + sign * self.get_threshold(i)) > (
                EXTENDED_NOISE * noise + 4 * DBL_EPSILON * fabs(penalty)
            ):
                entry.is_free, entry.sign, is_released = True, sign, True
                entry.release_count += 1
        return is_released

    cdef double get_sign(self, Py_ssize_t i) noexcept nogil:
        return 1.0 if self.point.high[i] > 0.0 else -1.0

    cdef int solve_for_multiplier(self, double multiplier) except -1 nogil:
        cdef Py_ssize_t i
        cdef Entry* entry
        self.trial_multiplier = multiplier
        for i in range(self.matrix.size):
            entry = self.entries + i
            entry.sign, entry.release_count = self.get_sign(i), 0
            entry.is_free = (
                self.get_distance(i, entry.lower) < 0.0
                and self.get_distance(i, entry.upper) > 0.0
                and (self.point.high[i] or not self.get_threshold(i))
            )
        # Each iteration activates a constraint, or spends one of its releases.
        while True:
            self.factorize()
            self.recompute_gradient()
            self.solve_direction()
            if self.take_step():
                continue
            self.recompute_gradient()
            if not self.release_constraints():
                break
        self.write_point(self.solution)
        if self.penalty.constraint:
            self.solve_sensitivity()
        return 0

    cdef void round_point(self, const double* point, double* rounded) noexcept:
        """Round to doubles by Babai's nearest-plane method, on the last factor.

        Each free coefficient compensates for the rounding of those after it.
        """
        cdef ExtendedArray errors = self.direction
        cdef Extended exact, ideal
        cdef const Entry* entry
        cdef Py_ssize_t a, j
        copy_array(rounded, point, self.problem.parameter_count)
        for a in range(self.matrix.pitch):
            set_element(errors, a, extend_scalar(0.0))
        for a in reversed(range(self.factor.size)):
            entry = self.entries + self.free[a]
            j = self.matrix.coordinates[self.free[a]]
            exact = get_element(self.split_point(point), j)
            if point[j] != 0.0:
                ideal = add_extended(exact, self.factor.substitute_back(errors, a))
                rounded[j] = round_scalar(ideal)
            rounded[j] = clamp(rounded[j], entry.lower, entry.upper)
            set_element(errors, a, subtract_extended(extend_scalar(rounded[j]), exact))

    cdef void solve_sensitivity(self) noexcept nogil:
        """Write -d solution / d multiplier to `sensitivity_direction`."""
        cdef Py_ssize_t a, i
        self.gradient_size = 1e-300
        for i in range(self.problem.n_scores, self.matrix.size):
            self.gradient_size = max(
                self.gradient_size, fabs(self.model_gradient.high[i])
            )
        for a in range(self.factor.size):
            set_element(
                self.sensitivity_direction, a, extend_scalar(self.get_normal(a))
            )
        self.factor.solve(self.sensitivity_direction)
        self.constraint_sensitivity = self.multiply_by_normal(
            self.sensitivity_direction
        )

    cdef double get_normal(self, Py_ssize_t a) noexcept nogil:
        if self.free[a] < self.problem.n_scores:
            return 0.0
        if self.penalty.constraint == L1_BALL:
            return self.entries[self.free[a]].sign
        return self.penalty.get_normal(
            self.solution, self.matrix.coordinates[self.free[a]]
        )

    cdef double multiply_by_normal(self, ExtendedArray direction) noexcept nogil:
        cdef Extended term, product = extend_scalar(0.0)
        cdef Py_ssize_t a
        for a in range(self.factor.size):
            term = scale_extended(get_element(direction, a), splat(self.get_normal(a)))
            product = add_extended(product, term)
        return round_scalar(product)

    cdef void update_multiplier(self) noexcept nogil:
        """Move the multiplier, so that `direction` stays on the set's boundary."""
        cdef double change = self.multiply_by_normal(self.direction)
        cdef Py_ssize_t a
        change /= self.constraint_sensitivity
        if not (isfinite(change) and self.multiplier):
            return
        for a in range(self.factor.size if self.penalty.constraint != BALL else 0):
            if self.factor.is_dependent(a) and self.get_normal(a):
                return  # A null vector fixes the multiplier.
        if self.penalty.constraint != SIMPLEX:
            change = max(change, -self.multiplier)
        self.multiplier += change
        self.trial_multiplier = self.multiplier
        self.solve_direction()

    cdef void refine_solution(
        self, const double* gradient, double* move, double* optimum
    ) noexcept:
        """Take a step of iterative refinement, given the gradient at the solution."""
        cdef Extended step
        cdef Py_ssize_t a, i
        self.load_gradient(gradient, self.model_gradient)
        self.solve_direction()
        if self.penalty.constraint:
            self.update_multiplier()
        clear_array(move, self.size)
        for a in range(self.factor.size):
            i, step = self.free[a], get_element(self.direction, a)
            set_element(self.split_point(move), self.matrix.coordinates[i], step)
            self.set_clamped(i, add_extended(get_element(self.point, i), step))
        self.write_point(optimum)
