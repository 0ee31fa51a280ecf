"""Lower bounds on the optimum by Fenchel duality, from sums with rounding errors.

    F(w) - F* <= Σ p·[ℓ(z) + ℓ*(u) - u·z] + [h(w) + h*(v) - v·w],    v = -Σ p·u·x

holds for a u that is exactly feasible. The bounds differ in how they reach one from the
computed u, from the cheapest on:

1. `bound_directly` widens each v by its error, which a penalty or a bound absorbs.
2. `bound_by_hessian` projects, with Newton's Hessian as the G of dual_projection.pyx.
3. `bound_by_extended_gram` projects with a G of its own, in double-double arithmetic.
"""

cimport cython
from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, fabs, isfinite, sqrt

from fastsgd._core.arrays cimport copy_array
from fastsgd._core.data cimport DatasetView, load_relative_weights
from fastsgd._core.extended cimport (
    Extended,
    ExtendedArray,
    get_element,
    round_scalar,
    scale_extended,
    subtract_extended,
)
from fastsgd._core.layout cimport Buffer
from fastsgd._core.operations cimport (
    CHI_SQUARE,
    DUAL_POSITIVE,
    DUAL_SQUARE,
    LOSS,
    LOSS_GAP,
    SCALAR_COUNT,
    SENSITIVITY,
    TERM_SIZE,
    DualScaling,
    RiskOperation,
)
from fastsgd._core.solver.cholesky cimport CholeskyFactor
from fastsgd._core.solver.dual_projection cimport DualPoint, DualProjection
from fastsgd._core.solver.executor cimport DataPass, add_operation
from fastsgd._core.solver.hessian cimport DenseHessian, ExtendedMatrix, split_buffer
from fastsgd._core.solver.penalty cimport DualShrinkage, IntervalVector
from fastsgd._core.solver.problem cimport Problem
from fastsgd._core.vector cimport (
    LANES,
    count_lanes,
    load,
    positive_part,
    reduce_sum,
    splat,
    vec,
)


cdef enum:
    # The projection keeps about six square matrices of this side, 1.2 GB in all.
    MAX_PROJECTED_UNKNOWNS = 5000


# Coordinates are chosen for errors this much above the sums', which a projection adds.
cdef double SELECTION_MARGIN = 1e3
# Above this, the intercept's imbalance is removed by a pass, and not added to the gap.
cdef double MAX_IMBALANCE = 1e-10
# What a class without rows keeps of softmax's probabilities, at most.
cdef double ABSENT_CLASS_MASS = 1e-25
# A double-precision Gram matrix is reliable down to this relative eigenvalue.
cdef double MIN_EIGENVALUE = 1e-10
# Heuristics that trade data passes against tightness. An error below the first fraction
# of the tolerance is not projected; an increase below the second is not measured.
cdef double PROJECTION_BUDGET = 0.01
cdef double SHRINKAGE_BUDGET = 0.1


@cython.final
cdef class DualityGap:
    def __init__(self, Problem problem):
        self.problem, self.penalty = problem, problem.penalty
        self.noise = DBL_EPSILON * (4 + sqrt(problem.n_rows))
        self.scale_memory = Buffer(problem.parameter_count)

    cdef set_scales(self, DenseHessian gram):
        """Set `scales` from `gram`, a Hessian with unit weights, or else by a pass."""
        cdef Problem problem = self.problem
        cdef const double* squares = NULL
        cdef Py_ssize_t c, j, index
        if gram is None:
            squares = problem.get_mean_squares()
        self.scales = self.scale_memory.start
        for c in range(problem.n_scores):
            self.scales[problem.coefficient_count + c] = 1.0
            for j in range(problem.layout.dim):
                index = problem.layout.get_index(c, j)
                self.scales[index] = sqrt(
                    squares[j] if squares else gram.get_diagonal(index)
                )
                self.largest_scale = max(self.largest_scale, self.scales[index])

    cdef double compute_score_size(self, const double* point) except -1:
        """Bound the root mean square of the sum of a score's absolute terms."""
        cdef Py_ssize_t j
        cdef double size = 0.0
        if not self.scales:
            self.set_scales(None)
        for j in range(self.problem.parameter_count):
            size += self.scales[j] * fabs(point[j])
        return size

    cdef double estimate_score_error(
        self, const double* point, const double* sums
    ) except -1:
        """Return how much rounding the products with `point` can change the loss."""
        if self.problem.is_extended:
            return 0.0
        return (
            2 * DBL_EPSILON * sqrt(sums[DUAL_SQUARE]) * self.compute_score_size(point)
        )

    cdef DualPoint read_sums(
        self,
        double* sums,
        const double* point,
        const double* optimum,
        double multiplier,
    ) noexcept:
        """Describe the dual point of these sums, and negate their gradient."""
        cdef double* v = sums + SCALAR_COUNT
        cdef double value = sums[LOSS] + self.penalty.compute_value(point)
        cdef double size = value + fabs(sums[LOSS_GAP]) + sums[TERM_SIZE]
        cdef Py_ssize_t j
        for j in range(self.problem.parameter_count):
            v[j] = -v[j]
        # The scores include the point's low parts, and the penalty's gap does not.
        for j in range(self.problem.parameter_count * self.problem.is_extended):
            size += fabs(v[j] * point[self.problem.parameter_count + j]) / DBL_EPSILON
        return DualPoint(
            v,
            point,
            optimum,
            multiplier,
            value,
            sums[LOSS],
            max(0.0, sums[LOSS_GAP]),
            sqrt(sums[DUAL_SQUARE]),
            sums[SENSITIVITY],
            4 * DBL_EPSILON * size,
            sums[CHI_SQUARE],
        )

    cdef double compute_gap(
        self,
        const DualPoint* dual,
        IntervalVector v,
        double tolerance,
        RiskOperation* risk,
    ) except? -1:
        """Return the gap for this v, after shrinking the dual point if that helps.

        Given `risk`, a pass may measure the shrunk point's loss gap.
        """
        cdef double[SCALAR_COUNT] sums
        cdef RiskOperation shrunk
        cdef double loss_gap = dual.loss_gap
        self.loss_gap = loss_gap
        cdef DualShrinkage best = self.penalty.choose_shrinkage(
            dual.point, v, dual.multiplier, dual.value, tolerance
        )
        # The loss gap is convex in the dual point, and equals the loss at 0.
        cdef double increase = (1.0 - best.factor) * max(0.0, dual.loss - loss_gap)
        self.derivative_factor = best.factor if dual.chi_square else 0.0
        if dual.chi_square:  # Shrinking by θ raises ℓ*'' by 1/θ at most.
            increase = min(
                increase, (1.0 - best.factor) ** 2 / best.factor * dual.chi_square
            )
        if risk and best.factor > 0.0 and increase > SHRINKAGE_BUDGET * tolerance:
            shrunk = risk[0]
            shrunk.scaling.factor, shrunk.needs_gradient = best.factor, False
            self.problem.evaluate_risk(&shrunk, sums)
            increase = min(increase, max(0.0, sums[LOSS_GAP]) - loss_gap)
        return max(0.0, loss_gap + increase + best.gap) + dual.rounding

    cdef double compute_imbalance(self, const double* sums) noexcept:
        """Return the fraction by which the dual point must shrink for Σ p·u to be 0."""
        cdef Problem problem = self.problem
        cdef const double* totals = sums + SCALAR_COUNT + problem.coefficient_count
        cdef double mass, fraction = 0.0, error = self.noise * sqrt(sums[DUAL_SQUARE])
        cdef Py_ssize_t c
        for c in range(problem.n_scores if problem.fit_intercept and error else 0):
            mass = (
                sums[DUAL_POSITIVE]
                if problem.n_scores == 1
                else problem.class_frequencies.start[c]
            )
            if mass or problem.n_scores == 1 or fabs(totals[c]) > ABSENT_CLASS_MASS:
                fraction = max(fraction, min(1.0, (fabs(totals[c]) + error) / mass))
        return fraction

    cdef satisfy_intercept_constraint(self, RiskOperation* risk, double* sums):
        """Rescale the stored u until Σ p·u = 0, if the `sums` show that it is not."""
        cdef double sensitivity = sums[SENSITIVITY]
        cdef const double* gradient = sums + SCALAR_COUNT
        cdef const double* imbalance = gradient + self.problem.coefficient_count
        if not self.compute_imbalance(sums) > MAX_IMBALANCE:
            return
        if self.problem.n_scores == 1:
            shrink_larger_side(
                &risk.scaling,
                sums[DUAL_POSITIVE],
                max(0.0, sums[DUAL_POSITIVE] - imbalance[0]),
            )
        else:
            self.balance_classes(&risk.scaling, imbalance)
        self.problem.evaluate_risk(risk, sums)
        # Shrinking at most halves a distance to the boundary, or to a breakpoint at 0.
        if min(risk.scaling.positive, risk.scaling.negative) < 0.5:
            sensitivity = INFINITY
        sums[SENSITIVITY] = 16 * sensitivity

    cdef balance_classes(self, DualScaling* scaling, const double* imbalance):
        """Mix the probabilities with a constant, to match the class frequencies."""
        cdef const double* frequencies = self.problem.class_frequencies.start
        cdef Py_ssize_t c, k = self.problem.n_scores
        if self.class_correction is None:
            self.class_correction = Buffer(k)
        for c in range(k):
            if imbalance[c] > ABSENT_CLASS_MASS:
                scaling.positive = min(
                    scaling.positive, frequencies[c] / (frequencies[c] + imbalance[c])
                )
        for c in range(k):
            self.class_correction.start[c] = max(
                0.0, frequencies[c] - scaling.positive * (frequencies[c] + imbalance[c])
            )
        scaling.class_correction = self.class_correction.start

    cdef void balance_stored_duals(self, RiskOperation* risk) noexcept:
        """Set the scaling before the pass, to avoid reading X a second time."""
        cdef Problem problem = self.problem
        cdef const DatasetView* data_view = problem.executor.data_view
        cdef vec term, positive = splat(0.0), negative = splat(0.0)
        cdef Py_ssize_t i
        if problem.n_scores > 1 or not problem.fit_intercept or not data_view:
            return
        for i from 0 <= i < problem.n_rows by LANES:
            term = load_relative_weights(data_view, i, count_lanes(i, problem.n_rows))
            term *= load(risk.duals + i, LANES)
            positive += positive_part(term)
            negative += positive_part(-term)
        shrink_larger_side(&risk.scaling, reduce_sum(positive), reduce_sum(negative))

    cdef double bound_directly(
        self,
        RiskOperation* risk,
        double* sums,
        const double* point,
        const double* optimum,
        double multiplier,
        double tolerance,
    ) except? -1:
        """Record the dual point that `risk` has summed, and return its gap at `point`.

        With a NULL operation, the point cannot be read again.
        """
        cdef Problem problem = self.problem
        cdef double imbalance = self.compute_imbalance(sums)
        cdef double score_size = self.compute_score_size(point)
        self.dual = self.read_sums(sums, point, optimum, multiplier)
        self.dual.rounding += self.estimate_score_error(point, sums)
        self.risk.duals, self.projected_gap = NULL, INFINITY
        if risk:
            self.risk = risk[0]
        cdef DualPoint balanced = self.dual
        cdef double error = (self.noise + imbalance) * balanced.dual_rms
        balanced.rounding += imbalance * balanced.loss
        # Softmax shrinks towards a fixed distribution, not to 0.
        if problem.n_scores > 1:
            error += 2 * imbalance
            balanced.rounding += imbalance * score_size
        self.dual_error = error
        return self.compute_gap(
            &balanced, IntervalVector(balanced.v, self.scales, error), tolerance, risk
        )

    cdef plan_projection(self, double tolerance, double distance):
        """Choose the coordinates to project, and set `projected_gap` if any help.

        `distance` is the projection's η if that is known, else 0.
        """
        cdef Problem problem = self.problem
        cdef const DualPoint* dual = &self.dual
        cdef double noise = SELECTION_MARGIN * (self.noise + distance) * dual.dual_rms
        cdef double budget = PROJECTION_BUDGET * max(tolerance, dual.loss_gap)
        cdef DualPoint exact = self.dual
        cdef double radius = self.penalty.compute_set_radius(dual.optimum)
        cdef double cost = self.penalty.estimate_error_cost(
            noise * self.largest_scale,
            radius,
            self.penalty.min_weight,
            dual.multiplier,
            dual.value,
        )
        if dual.rounding + self.noise * dual.loss <= budget >= cost:
            return
        if self.projection is None:
            self.projection = DualProjection(problem)
        self.violation = self.projection.select_coordinates(
            dual, self.scales, noise, budget
        )
        exact.rounding = 0.0
        self.projected_gap = self.compute_gap(
            &exact, IntervalVector(self.projection.v, self.scales, 0.0), tolerance, NULL
        )

    cdef double bound_by_hessian(
        self, DenseHessian hessian, double tolerance
    ) except? -1:
        """Return the gap at the dual point's `point`, after `plan_projection`.

        The dual point must be CORRECTED with this Hessian, unless the loss is squared
        error. The correction must keep half of each row's distance to its boundary.
        """
        cdef Problem problem = self.problem
        cdef DualProjection projection = self.projection
        cdef DualPoint dual = self.dual
        cdef CholeskyFactor factor = CholeskyFactor(problem, projection.count)
        cdef double error = self.noise * dual.dual_rms
        cdef double ratio, square = 0.0, largest_ratio = 0.0
        cdef Py_ssize_t a, j
        hessian.assemble(0.0)
        factor.load_matrix(
            ExtendedArray(hessian.matrix.start, NULL),
            problem.parameter_count,
            projection.coordinates,
            projection.count,
        )
        factor.factorize(MIN_EIGENVALUE)
        cdef double inverse_norm = factor.estimate_inverse_norm()
        self.is_ill_conditioned = not inverse_norm * MIN_EIGENVALUE < 1.0
        if self.is_ill_conditioned:
            return INFINITY
        for a in range(projection.count):
            if not factor.is_dependent(a):
                ratio = self.scales[projection.coordinates[a]] / factor.norms[a]
                square += ratio * ratio
                largest_ratio = max(largest_ratio, ratio)
        copy_array(projection.v, dual.v, problem.parameter_count)
        projection.project_coordinates(&dual, NULL, factor, error)
        cdef double distance = projection.distance + error * sqrt(square * inverse_norm)
        cdef double sensitivity = sqrt(sqrt(dual.sensitivity))
        cdef double step = sensitivity * largest_ratio * sqrt(inverse_norm) * distance
        if not step <= 0.5:
            return INFINITY
        for j in range(problem.coefficient_count):
            projection.errors[j] = error * self.scales[j]
            projection.errors[j] += distance * sqrt(hessian.get_diagonal(j))
        for j in projection.coordinates[:projection.count]:
            projection.errors[j] = 0.0
        if not projection.resolve_dependent(
            &dual, factor, hessian.weights.start, False
        ):
            self.is_ill_conditioned = True
            return INFINITY
        # Bounds a row's Hessian weight over the second derivative of its loss.
        cdef double weight_ratio = sensitivity
        if problem.loss.is_piecewise:
            weight_ratio = (
                hessian.get_sampling_factor()
                if problem.loss.conjugate_curvature
                else 0.0
            )
        cdef double root_gap = sqrt((1 + step) * dual.loss_gap)
        dual.chi_square = 0.0
        dual.loss_gap = (root_gap + distance * sqrt(2 * weight_ratio)) ** 2
        dual.rounding += projection.null_error
        return self.compute_gap(
            &dual, IntervalVector(projection.v, projection.errors, 1.0), tolerance, NULL
        )

    cdef bint may_project_to(self, double tolerance) noexcept:
        """Return whether `bound_by_extended_gram` could reach this gap."""
        if not (self.risk.duals and self.projected_gap <= tolerance):
            return False
        cdef double violation = self.violation / self.dual.dual_rms
        return violation <= max(
            SELECTION_MARGIN * self.noise,
            tolerance / (self.dual.loss * sqrt(self.problem.n_rows)),
        )

    cdef double bound_by_extended_gram(self, double tolerance) except? -1:
        """Return a lower bound from the stored dual point, after `plan_projection`.

        G weights row i by (p·ρ)², where ρ is |u| or the domain's radius around 0. The
        correction then moves each u by at most η·ρ, and shrinking by 1 - η keeps it
        feasible.
        """
        cdef Problem problem = self.problem
        cdef DualProjection projection = self.projection
        cdef Buffer point = Buffer(problem.get_iterate_size())
        cdef Buffer sums = Buffer(2 * (SCALAR_COUNT + problem.parameter_count))
        cdef Buffer indices = Buffer(projection.count)
        cdef RiskOperation risk = self.risk
        cdef DataPass data_pass
        cdef Py_ssize_t a, j
        columns = projection.list_columns()
        if len(columns) * problem.n_scores > MAX_PROJECTED_UNKNOWNS:
            return 0.0
        if self.weights is None:
            self.weights = problem.executor.allocate_rows(problem.n_scores)
        copy_array(point.start, self.dual.point, point.size)
        problem.remove_shift(point.start, 0.0)
        projection.has_null_component = False
        risk.header.is_extended, risk.header.shift = True, NULL
        risk.needs_gradient = True
        problem.set_iterate(&risk, point.start)
        risk.scores = NULL
        risk.projection_weights, risk.radius = self.weights.start, self.dual.dual_rms
        problem.set_risk_output(&risk, sums.start)
        data_pass.count = 0
        add_operation(&data_pass, &risk, sizeof(risk))
        cdef ExtendedMatrix gram = ExtendedMatrix(problem, columns)
        gram.compute_entries(&data_pass, self.weights.start)

        cdef DualPoint dual = self.read_sums(
            sums.start, point.start, self.dual.optimum, self.dual.multiplier
        )
        cdef double* v_low = split_buffer(sums).low + SCALAR_COUNT
        for j in range(problem.parameter_count):
            v_low[j] = -v_low[j]
        for a in range(projection.count):
            j = gram.get_row_index(projection.coordinates[a])
            (<Py_ssize_t*>indices.start)[a] = j
        cdef CholeskyFactor factor = CholeskyFactor(problem, projection.count)
        factor.load_matrix(
            gram.entries, gram.pitch, <Py_ssize_t*>indices.start, projection.count
        )
        with nogil:
            factor.factorize_extended(gram.resolution)
        self.write_shifted_v(&dual, v_low)
        cdef double negligible_distance = SELECTION_MARGIN * DBL_EPSILON
        projection.project_coordinates(&dual, v_low, factor, negligible_distance)
        cdef double step = projection.distance + 4 * DBL_EPSILON
        if not step <= 0.5:
            return 0.0
        self.dual_error += 2 * step * dual.dual_rms
        for j in range(problem.coefficient_count):
            projection.errors[j] = 2 * step * dual.dual_rms * self.scales[j]
        for j in projection.coordinates[:projection.count]:
            projection.errors[j] = 0.0
        if not projection.resolve_dependent(&dual, factor, self.weights.start, True):
            return 0.0
        for j in range(problem.coefficient_count):
            projection.v[j] *= 1.0 - step
        dual.rounding += projection.null_error
        dual.rounding += 2 * step * self.bound_interior_mismatch(&dual)
        cdef double gap = self.compute_gap(
            &dual, IntervalVector(projection.v, projection.errors, 1.0), tolerance, NULL
        )
        return dual.value - gap if isfinite(gap) else 0.0

    cdef void write_shifted_v(self, const DualPoint* dual, double* v_low) noexcept:
        """Give the projection v for the shifted columns, which its errors are for.

        The two agree once the intercepts' entries are projected to 0.
        """
        cdef Problem problem = self.problem
        cdef ExtendedArray v = ExtendedArray(<double*>dual.v, v_low)
        cdef Extended total
        cdef Py_ssize_t j
        for j in range(problem.coefficient_count):
            total = get_element(v, problem.coefficient_count + problem.get_class(j))
            total = scale_extended(total, splat(problem.get_shift(j)))
            total = subtract_extended(get_element(v, j), total)
            self.projection.v[j] = round_scalar(total) if self.scales[j] else 0.0

    cdef double bound_interior_mismatch(self, const DualPoint* dual) noexcept:
        """Bound the loss gap of any dual point that is within ρ of 0."""
        cdef Problem problem = self.problem
        if problem.loss.uses_margin or problem.n_scores > 1:  # Between 0 and u.
            return dual.loss + dual.loss_gap
        cdef double epsilon = problem.loss.epsilon if problem.loss.is_piecewise else 1.0
        return 4 * dual.loss + dual.loss_gap + 2 * epsilon * dual.dual_rms


cdef void shrink_larger_side(
    DualScaling* scaling, double positive, double negative
) noexcept:
    if positive > negative:
        scaling.positive *= negative / positive
    elif negative > positive:
        scaling.negative *= positive / negative
