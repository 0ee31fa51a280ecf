"""Make a dual point exactly feasible in the coordinates where rounding would otherwise
invalidate its bound: the intercepts, the unpenalised coefficients, and huge columns.

For row weights D and G = XᵀDX, adding D·X·G⁻¹e to the dual point changes v by e. The
correction is never formed. Its size is η = sqrt(eᵀG⁻¹e), which duality_gap.pyx adds to
the gap. A column that depends on the others takes the v that they imply, once a pass
has confirmed the null vector. The same pass tests recession directions.
"""

import numpy as np

cimport cython
from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, exp as scalar_exp, fabs, sqrt

from fastsgd._core.arrays cimport clamp, clear_array, copy_array
from fastsgd._core.extended cimport (
    ExtendedArray,
    add_to_element,
    extend_scalar,
    round_scalar,
)
from fastsgd._core.layout cimport Buffer, Layout
from fastsgd._core.operations cimport (
    ADVERSE_SQUARES,
    DIRECTION,
    FAVOURABLE_COUNT,
    FAVOURABLE_SQUARES,
    LOG_TERM_SIZES,
    SCALAR_COUNT,
    SCORE_COUNT,
    DirectionOperation,
)
from fastsgd._core.solver.cholesky cimport CholeskyFactor
from fastsgd._core.solver.hessian cimport split_buffer
from fastsgd._core.solver.penalty cimport Interval, Penalty
from fastsgd._core.solver.problem cimport Problem


cdef enum:
    # Null vectors are tested as sums of this many, which dilutes each by as much.
    NULL_GROUP_SIZE = 8


# A null vector cancels, in the mean over rows, to this many units in the last place.
cdef double NULL_ULPS = 4.0
# Separation allows adverse movements of this size, relative to the favourable ones. Two
# overlapping rows among n give about 1/n.
cdef double SEPARATION_TOLERANCE = 1e-7
# Entries of a Newton step below this fraction of the largest are not part of a
# recession direction, but what the other coefficients have left to converge.
cdef double RECESSION_NOISE = 1e-5
# The relative error of a null vector from a G in double precision; a heuristic.
cdef double GRAM_NOISE = 1e-9
# Its multiples weight the null vectors of a group, so that their errors do not cancel.
cdef double GOLDEN_FRACTION = 0.6180339887498949


@cython.final
cdef class DualProjection:
    def __init__(self, Problem problem):
        self.problem, self.penalty = problem, problem.penalty
        self.memory = Buffer(6 * problem.parameter_count)
        self.v = self.memory.start
        self.errors = self.v + problem.parameter_count
        self.direction = self.v + 2 * problem.parameter_count
        self.null_component = self.v + 4 * problem.parameter_count
        self.thresholds = self.v + 5 * problem.parameter_count
        self.coordinates = <Py_ssize_t*>(self.v + 3 * problem.parameter_count)

    cdef Interval get_interval(self, const DualPoint* dual, Py_ssize_t j) noexcept:
        if j >= self.problem.coefficient_count:
            return Interval(0.0, 0.0)
        return self.penalty.compute_subdifferential(
            dual.optimum, dual.multiplier, self.thresholds[j], j
        )

    cdef double select_coordinates(
        self, const DualPoint* dual, const double* scales, double noise, double budget
    ) noexcept:
        """Choose the coordinates where an error of noise·scale costs over `budget`.

        Moves their `v` to the subdifferential, and returns the largest move over scale.
        """
        cdef Problem problem = self.problem
        cdef double error, violation = 0.0
        cdef double radius = self.penalty.compute_set_radius(dual.optimum)
        cdef Interval interval
        cdef Py_ssize_t j
        cdef int rank
        self.penalty.write_thresholds(dual.optimum, dual.multiplier, self.thresholds)
        copy_array(self.v, dual.v, problem.parameter_count)
        self.count = 0
        for j in range(problem.n_scores * problem.fit_intercept):
            self.coordinates[j], self.count = problem.coefficient_count + j, j + 1
        # A dependent column comes last and gets an inexact v, which needs a penalty.
        for rank in range(2 if self.penalty.min_weight > 0.0 else 0, 4):
            for j in range(problem.coefficient_count):
                if (self.penalty.get_weight(j) > 0.0) != rank // 2:
                    continue
                interval, error = self.get_interval(dual, j), noise * scales[j]
                if (interval.low < interval.high) != rank % 2 or error == 0.0:
                    continue
                if interval.low + error < dual.v[j] < interval.high - error:
                    continue
                if budget < self.penalty.estimate_error_cost(
                    error,
                    min(radius, self.penalty.get_upper(j) - self.penalty.get_lower(j)),
                    self.penalty.get_weight(j),
                    dual.multiplier,
                    dual.value,
                ):
                    self.coordinates[self.count] = j
                    self.count += 1
        for j in self.coordinates[:self.count]:
            interval = self.get_interval(dual, j)
            self.v[j] = clamp(dual.v[j], interval.low, interval.high)
            violation = max(violation, fabs(self.v[j] - dual.v[j]) / scales[j])
        return violation

    cdef list_columns(self):
        """Return the sorted columns of X that the chosen coordinates belong to."""
        cdef Py_ssize_t j
        columns = set()
        for j in self.coordinates[:self.count]:
            if j < self.problem.coefficient_count:
                columns.add(self.problem.get_column(j))
        return np.array(sorted(columns), np.intp)

    cdef project_coordinates(
        self,
        const DualPoint* dual,
        const double* v_low,
        CholeskyFactor factor,
        double negligible_distance,
    ):
        """Set `distance` and the chosen entries of `v`, from their factor of G.

        Each takes the nearest feasible value, given the corrections before it. One
        within rounding of its limit is set to it, for those that depend on it.
        """
        cdef Buffer buffer = Buffer(2 * factor.pitch)
        cdef ExtendedArray x = split_buffer(buffer)
        cdef Interval interval
        cdef double limit, margin, square = 0.0
        cdef bint is_lower
        cdef Py_ssize_t a, j
        for a in range(self.count):
            j = self.coordinates[a]
            x.high[a], x.low[a] = dual.v[j], v_low[j] if v_low else 0.0
        for a in range(self.count):
            j = self.coordinates[a]
            interval = self.get_interval(dual, j)
            self.v[j], self.errors[j] = x.high[a], 0.0
            is_lower = x.high[a] - interval.low < interval.high - x.high[a]
            limit = interval.low if is_lower else interval.high
            margin = (x.high[a] - limit) * (1.0 if is_lower else -1.0)
            if margin * factor.inverse_pivots.high[a] <= negligible_distance:
                self.v[j] = limit
                add_to_element(x, a, extend_scalar(-self.v[j]))
                square += round_scalar(factor.substitute_forward(x, a)) ** 2
        self.distance = sqrt(square)

    cdef bint resolve_dependent(
        self,
        const DualPoint* dual,
        CholeskyFactor factor,
        double* hessian_weights,
        bint is_exact,
    ) except -1:
        """Set the dependent coordinates; return whether X confirms their dependence.

        `hessian_weights` are the weights of G. An exact G is unshifted and in
        double-double arithmetic, and weights every row that the dual point uses.
        """
        cdef Problem problem = self.problem
        cdef double* t = factor.null_vector.high
        # Smaller entries of a null vector come from rounding X, or G.
        cdef double noise = max(0.5 * problem.data_epsilon, GRAM_NOISE * (not is_exact))
        cdef double size, implied_v, term_size, residual, weight
        cdef Py_ssize_t a, i, j, pending = 0
        self.null_error, self.has_null_component = 0.0, False
        clear_array(self.null_component, problem.parameter_count)
        clear_array(self.direction, problem.parameter_count)
        for a in range(self.count):
            if not factor.is_dependent(a):
                continue
            j, weight = self.coordinates[a], 0.0
            if not self.write_class_sum(a, t):
                size = factor.compute_null_vector(a)
                if size == 0.0 and not is_exact:
                    return False
                self.remove_noise(factor, t, a, noise * size)
                pending, self.has_null_component = pending + 1, True
                weight = (1.0 + pending * GOLDEN_FRACTION % 1.0) / (size or 1.0)
            implied_v = term_size = residual = 0.0
            for i in range(a + 1):
                self.direction[self.coordinates[i]] += weight * t[i]
                self.null_component[self.coordinates[i]] += dual.optimum[j] * t[i]
                residual += t[i] * dual.v[self.coordinates[i]]
                if i < a:
                    implied_v -= t[i] * self.v[self.coordinates[i]]
                    term_size += fabs(t[i] * self.v[self.coordinates[i]])
            self.v[j] = implied_v
            self.errors[j] = max(noise, 4 * DBL_EPSILON) * term_size
            self.null_error += fabs(residual * dual.point[j]) * (weight != 0.0)
            if pending == NULL_GROUP_SIZE:
                if not self.verify_direction(factor, hessian_weights, is_exact, noise):
                    return False
                pending = 0
        return (
            not pending
            or self.verify_direction(factor, hessian_weights, is_exact, noise)
        )

    cdef bint write_class_sum(self, Py_ssize_t a, double* t) noexcept:
        """Write softmax's null vector, if entry a is the last of a column's classes."""
        cdef Problem problem = self.problem
        cdef Py_ssize_t i, count = 0, column = problem.get_column(self.coordinates[a])
        for i in range(a + 1):
            t[i] = problem.get_column(self.coordinates[i]) == column
            count += t[i] != 0.0
        return count == problem.n_scores > 1

    cdef void remove_noise(
        self, CholeskyFactor factor, double* t, Py_ssize_t stop, double noise
    ) noexcept:
        cdef Py_ssize_t i
        for i in range(stop):
            if fabs(t[i]) * factor.norms[i] < noise:
                t[i] = 0.0

    cdef bint verify_direction(
        self,
        CholeskyFactor factor,
        double* hessian_weights,
        bint is_exact,
        double noise,
    ) except -1:
        """Test `direction` against the rows of X, and clear it."""
        if not is_exact:
            self.refine_direction(factor, hessian_weights, noise)
        cdef bint is_null = is_null_direction(
            self.problem, self.direction, hessian_weights if is_exact else NULL
        )
        clear_array(self.direction, self.problem.parameter_count)
        return is_null

    cdef refine_direction(
        self, CholeskyFactor factor, double* hessian_weights, double noise
    ):
        """Remove the error that a rounded G leaves in `direction`, and the shift."""
        cdef Problem problem = self.problem
        cdef Buffer sums = Buffer(SCALAR_COUNT + problem.parameter_count)
        cdef Buffer buffer = Buffer(2 * factor.pitch)
        cdef ExtendedArray x = split_buffer(buffer)
        cdef Py_ssize_t a
        cdef double size = 0.0
        problem.multiply_hessian(hessian_weights, 0.0, self.direction, sums.start)
        for a in range(self.count):
            x.high[a] = sums.start[SCALAR_COUNT + self.coordinates[a]]
        factor.solve(x)
        for a in range(self.count):
            x.high[a] = self.direction[self.coordinates[a]] - x.high[a]
            size += fabs(x.high[a]) * factor.norms[a]
        self.remove_noise(factor, x.high, self.count, noise * size)
        for a in range(self.count):
            self.direction[self.coordinates[a]] = x.high[a]
        problem.remove_shift(self.direction, 0.0)


cdef DirectionOperation make_direction_test(
    Problem problem, double* direction, double* sums
) noexcept:
    """Return the operation for a direction in unshifted coordinates."""
    cdef DirectionOperation test
    problem.initialize(&test, sizeof(test), DIRECTION, sums, SCALAR_COUNT)
    test.header.is_extended, test.header.shift = True, NULL
    test.direction = problem.split_parameters(direction)
    return test


cdef bint is_null_direction(
    Problem problem, double* direction, double* weights
) except -1:
    """Test the scores with non-zero `weights`, or all of them if that is NULL."""
    cdef double[SCALAR_COUNT] sums
    cdef DirectionOperation test = make_direction_test(problem, direction, sums)
    cdef double tolerance = NULL_ULPS * problem.data_epsilon
    cdef int _
    test.weights = weights
    for _ in range(2):
        problem.execute(&test, sizeof(test))
        if sums[ADVERSE_SQUARES] <= tolerance * tolerance * sums[SCORE_COUNT]:
            return True
        # A row near 0 carries the rounding error of a column that was centred.
        test.min_term_size = scalar_exp(sums[LOG_TERM_SIZES] / sums[SCORE_COUNT])
    return False


cdef clear_separated_duals(Problem problem, double* direction, double* duals):
    """Set u to 0 in the rows that a recession direction separates."""
    cdef double[SCALAR_COUNT] sums
    cdef DirectionOperation test = make_direction_test(problem, direction, sums)
    test.is_one_sided, test.base_duals, test.duals = True, duals, duals
    problem.execute(&test, sizeof(test))


cdef void merge_close_classes(
    Problem problem, double* direction, const double* scales, double noise
) noexcept:
    """Equate the entries of classes that differ only by noise, column by column."""
    cdef Layout layout = problem.layout
    cdef Py_ssize_t a, b, j, first, second
    for j in range(layout.dim + 1):
        for a in range(layout.n_scores):
            first = layout.get_index(a, j) if j < layout.dim else layout.size + a
            for b in range(a):
                second = layout.get_index(b, j) if j < layout.dim else layout.size + b
                if fabs(direction[first] - direction[second]) * scales[first] <= noise:
                    direction[first] = direction[second]


cdef void shift_classes_into_bounds(Problem problem, double* direction) noexcept:
    """Add a constant over each column's classes, to which softmax is invariant."""
    cdef Py_ssize_t c, j, index
    cdef double shift, min_shift, max_shift
    for j in range(problem.layout.dim):
        min_shift, max_shift = -INFINITY, INFINITY
        for c in range(problem.n_scores):
            index = problem.layout.get_index(c, j)
            if not problem.penalty.may_diverge(index, -1.0):
                min_shift = max(min_shift, -direction[index])
            if not problem.penalty.may_diverge(index, 1.0):
                max_shift = min(max_shift, -direction[index])
        shift = clamp(0.0, min_shift, max_shift)
        for c in range(problem.n_scores):
            direction[problem.layout.get_index(c, j)] += shift


cdef Buffer find_recession_direction(
    Problem problem, const double* candidate, const double* scales, bint is_exact
):
    """Return a direction near `candidate` along which the set and the loss recede.

    Unless `is_exact`, the candidate is a Newton step. Returns None if there is none.
    """
    cdef Penalty penalty = problem.penalty
    cdef Buffer result = Buffer(problem.parameter_count)
    cdef double* direction = result.start
    cdef double[SCALAR_COUNT] sums
    cdef DirectionOperation test = make_direction_test(problem, direction, sums)
    cdef double largest = 0.0, total = 0.0, size = 0.0
    cdef Py_ssize_t j
    copy_array(direction, candidate, problem.parameter_count)
    for j in range(problem.parameter_count):
        largest = max(largest, fabs(direction[j]) * scales[j])
    cdef double noise = (not is_exact) * RECESSION_NOISE * largest
    if problem.n_scores > 1:
        merge_close_classes(problem, direction, scales, noise)
        if not penalty.constraint:
            shift_classes_into_bounds(problem, direction)
    for j in range(problem.parameter_count):
        if fabs(direction[j]) * scales[j] <= noise:
            direction[j] = 0.0
    for j in range(problem.coefficient_count):
        if not penalty.may_diverge(j, direction[j]):
            direction[j] = 0.0
        total, size = total + direction[j], size + fabs(direction[j])
    if penalty.constraint and fabs(total) > RECESSION_NOISE * size:
        return None
    problem.remove_shift(direction, noise)
    test.is_one_sided = True
    problem.execute(&test, sizeof(test))
    if sums[FAVOURABLE_SQUARES] and sums[ADVERSE_SQUARES] <= (not is_exact) * (
        SEPARATION_TOLERANCE**2 * sums[FAVOURABLE_SQUARES] / sums[FAVOURABLE_COUNT]
    ):
        return result
    return None
