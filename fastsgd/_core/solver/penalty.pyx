"""The part of F that is not the loss: h(w), which is infinite outside the set, and else

    h(w) = (l2/2) Σ pⱼwⱼ² + l1 Σ_g √|g|·p_g·‖w_g‖₂.

A ball, an L1 ball or a simplex is one multiplier on top of separable terms. The part of
the duality gap that h contributes is its Fenchel-Young gap, h(w) + h*(v) - v·w.
Groups allow only a ball, or bounds of 0 on their members.
"""

import numpy as np

cimport cython
from libc.float cimport DBL_EPSILON, DBL_MIN
from libc.math cimport INFINITY, fabs, isfinite, sqrt

from fastsgd._core.arrays cimport clamp, compute_penalty
from fastsgd._core.layout cimport Buffer, Layout
from fastsgd._core.sets cimport Bounds
from fastsgd._core.vector cimport (
    LANES,
    MAX_LANES,
    any_less,
    clip,
    get_lane,
    load,
    madd,
    reduce_sum,
    select_less,
    soft_threshold,
    splat,
    store,
    vec,
    vec_abs,
    vec_max,
    vec_min,
)

# Points stay this far inside a ball, so that no other rounding finds them outside.
cdef double BALL_MARGIN = 1e-15
# The violation that summing a few thousand coefficients can leave, over their size.
cdef double FEASIBILITY_TOLERANCE = 1e-13
# Heuristic: `shrink_into_ball` skips a coefficient below this fraction of its distance
# to the centre, if the others then move by less than the second fraction.
cdef double MIN_SHRUNK_RATIO = 1e-3
cdef double MAX_SHRINK_FRACTION = 0.01
# Rounding must not leave v above a threshold, since a tiny l2 would magnify the excess.
cdef double EXCESS_MARGIN = 2 * DBL_EPSILON
# A smaller sum of squares has lost digits to underflow. Multiplying its entries by the
# second number, 2⁶⁰⁰, keeps all their squares in range.
cdef double MIN_SQUARE = 1e-290
cdef double UNDERFLOW_SCALE = 4.149515568880993e180


cdef struct Norm:
    double square, scaled_square


cdef struct EntryGap:
    vec quadratic, inverse_quadratic, threshold, w, lower, upper


# The arguments of `compute_gap`, and its sums so far.
cdef struct GapSums:
    const double* w
    IntervalVector v
    double factor, multiplier, objective
    double gap
    double term_size  # whose rounding must not lower the bound


# How far v exceeds the thresholds, as each kind of constraint measures it.
cdef struct DualExcess:
    double square, largest
    double factor  # that removes it


@cython.final
cdef class Penalty:
    def __init__(
        self,
        Layout layout,
        lower,
        upper,
        ConstraintKind constraint,
        double constraint_bound,
        center,
    ):
        cdef Buffer lower_buffer, upper_buffer, center_buffer
        cdef Py_ssize_t i
        self.constraint = constraint
        self.constraint_bound = constraint_bound
        self.size, self.min_weight = layout.size, 1.0
        is_shared = isinstance(lower, float) and isinstance(upper, float)
        self.is_bounded = not is_shared or lower > -INFINITY or upper < INFINITY
        # The padding must be 0, which shared bounds may not allow.
        if is_shared and lower <= 0.0 <= upper and constraint != SIMPLEX:
            lower_buffer = upper_buffer = Buffer(2 * MAX_LANES)
            self.bounds = Bounds(lower_buffer.start, lower_buffer.start + MAX_LANES, 0)
            for i in range(MAX_LANES):
                lower_buffer.start[i], lower_buffer.start[MAX_LANES + i] = lower, upper
        else:
            lower_buffer, upper_buffer = layout.pack(lower), layout.pack(upper)
            self.bounds = Bounds(lower_buffer.start, upper_buffer.start, -1)
        self.buffers = [lower_buffer, upper_buffer]
        if center is not None:
            center_buffer = layout.pack(center)
            self.buffers.append(center_buffer)
            self.center = center_buffer.start

    def set_weights(self, Layout layout, weights):
        cdef Buffer buffer = Buffer(layout.size)
        buffer.array()[:] = 1.0
        layout.view(buffer.array())[...] = weights
        self.buffers.append(buffer)
        self.weights, self.min_weight = buffer.start, weights.min()

    def set_groups(self, Layout layout, starts, members, weights):
        """Take a `GroupTable`, whose members index the flattened (k, d) array."""
        packed_members = layout.view(np.arange(layout.size)).ravel()[members]
        cdef Buffer start_buffer = copy_to_buffer(starts, np.intp)
        cdef Buffer member_buffer = copy_to_buffer(packed_members, np.intp)
        cdef Buffer weight_buffer = copy_to_buffer(weights, np.float64)
        self.buffers += [start_buffer, member_buffer, weight_buffer]
        self.group_count, self.group_weights = len(weights), weight_buffer.start
        self.group_starts = <Py_ssize_t*>start_buffer.start
        self.group_members = <Py_ssize_t*>member_buffer.start
        cdef Buffer flags = Buffer(layout.size)
        cdef Py_ssize_t g, j
        self.buffers.append(flags)
        self.group_flags = flags.start
        for g in range(self.group_count):
            for j in self.group_members[self.group_starts[g]:self.group_starts[g + 1]]:
                flags.start[j] = self.group_weights[g] > 0.0 and (
                    self.group_starts[g + 1] > self.group_starts[g] + 1
                    or self.group_weights[g] != self.get_weight(j)
                )

    cdef double compute_group_norm(self, const double* w, Py_ssize_t g) noexcept nogil:
        cdef Py_ssize_t j
        cdef Norm norm = Norm(0.0, 0.0)
        for j in self.group_members[self.group_starts[g]:self.group_starts[g + 1]]:
            add_to_norm(&norm, w[j])
        return get_norm(norm)

    cdef double compute_value(self, const double* w) noexcept nogil:
        if not (self.weights or self.group_count):
            return compute_penalty(w, self.size, self.l2, self.l1)
        cdef vec x, terms = splat(0.0), half_l2 = splat(0.5 * self.l2)
        cdef vec l1 = splat(0.0 if self.group_count else self.l1)
        cdef double norms = 0.0
        cdef Py_ssize_t g, j
        for j from 0 <= j < self.size by LANES:
            x = vec_abs(load(w + j, LANES))
            terms = madd(x * self.load_weights(j), madd(x, half_l2, l1), terms)
        for g in range(self.group_count if self.l1 else 0):
            norms += self.group_weights[g] * self.compute_group_norm(w, g)
        return reduce_sum(terms) + self.l1 * norms

    cdef double compute_directional_derivative(
        self, const double* start, const double* step, double length
    ) noexcept nogil:
        cdef vec w, direction, slope, zero = splat(0.0), terms = splat(0.0)
        cdef vec l1 = splat(0.0 if self.group_count else self.l1)
        cdef double x, product, derivative = 0.0
        cdef Norm norm
        cdef Py_ssize_t g, j
        for j from 0 <= j < self.size by LANES:
            direction = load(step + j, LANES)
            w = load(start + j, LANES) + splat(length) * direction
            slope = select_less(zero, w, l1, select_less(w, zero, -l1, zero))
            slope = madd(splat(self.l2), w, slope)
            terms = madd(direction * self.load_weights(j), slope, terms)
        for g in range(self.group_count if self.l1 else 0):
            norm, product = Norm(0.0, 0.0), 0.0
            for j in self.group_members[self.group_starts[g]:self.group_starts[g + 1]]:
                x = start[j] + length * step[j]
                add_to_norm(&norm, x)
                product += x * step[j]
            if product:
                derivative += self.group_weights[g] * (product / get_norm(norm))
        return reduce_sum(terms) + self.l1 * derivative

    cdef double compute_l2_curvature(self, const double* step) noexcept nogil:
        """Return the second derivative of the l2 term along `step`."""
        cdef vec direction, squares = splat(0.0)
        cdef Py_ssize_t j
        for j from 0 <= j < self.size by LANES:
            direction = load(step + j, LANES)
            squares = madd(direction * self.load_weights(j), direction, squares)
        return self.l2 * reduce_sum(squares)

    cdef double get_normal(self, const double* w, Py_ssize_t j) noexcept nogil:
        """Return how the multiplier enters the gradient along coefficient j."""
        if self.constraint == BALL:
            return w[j] - self.get_center(j)
        return 1.0 if self.constraint == SIMPLEX or w[j] > 0.0 else -1.0

    cdef double evaluate_constraint(self, const double* w) noexcept nogil:
        """Return the norm or the sum that `constraint_bound` limits."""
        cdef Py_ssize_t j
        cdef vec x, sums = splat(0.0)
        if self.constraint == NO_CONSTRAINT:
            return 0.0
        for j from 0 <= j < self.size by LANES:
            x = load(w + j, LANES)
            if self.center:
                x -= load(self.center + j, LANES)
            if self.constraint == BALL:
                sums = madd(x, x, sums)
            else:
                sums += x if self.constraint == SIMPLEX else vec_abs(x)
        return sqrt(reduce_sum(sums)) if self.constraint == BALL else reduce_sum(sums)

    cdef void restore_feasibility(self, double* w) noexcept nogil:
        """Remove a small violation of the constraint, keeping zeros and bounds."""
        cdef double best_margin, margin
        cdef double excess = self.evaluate_constraint(w) - self.constraint_bound
        cdef Py_ssize_t j, chosen = 0
        if self.constraint == SIMPLEX:
            best_margin = -1.0
            for j in range(self.size):
                margin = min(
                    w[j] - excess - self.get_lower(j), self.get_upper(j) - w[j] + excess
                )
                margin = min(margin, fabs(w[j]))
                if (
                    margin > best_margin
                    and self.get_lower(j) < w[j] < self.get_upper(j)
                ):
                    best_margin, chosen = margin, j
            if best_margin >= 0.0:
                w[chosen] -= excess
        elif self.constraint and excess > -BALL_MARGIN * self.constraint_bound:
            self.shrink_into_ball(w, excess + 2 * BALL_MARGIN * self.constraint_bound)

    cdef void shrink_into_ball(self, double* w, double excess) noexcept nogil:
        """Move towards the centre, except coefficients far smaller than that distance.

        Such a coefficient may belong to a huge column.
        """
        cdef double distance, square = 0.0, extent = self.evaluate_constraint(w)
        cdef double min_ratio = MIN_SHRUNK_RATIO, fraction = excess / extent
        cdef Py_ssize_t j
        for j in range(self.size if self.center else 0):
            distance = w[j] - self.center[j]
            square += distance * distance * (fabs(w[j]) >= min_ratio * fabs(distance))
        if fraction * extent * extent < MAX_SHRINK_FRACTION * square:
            fraction *= extent * extent / square
        else:
            min_ratio = 0.0
        for j in range(self.size):
            distance = w[j] - self.get_center(j)
            w[j] -= distance * fraction * (fabs(w[j]) >= min_ratio * fabs(distance))

    cdef bint contains(self, const double* w) noexcept nogil:
        cdef Py_ssize_t j
        cdef double excess = self.evaluate_constraint(w) - self.constraint_bound
        cdef double size = fabs(self.constraint_bound)
        for j in range(self.size if self.is_bounded or self.constraint else 0):
            if not self.get_lower(j) <= w[j] <= self.get_upper(j):
                return False
            size += fabs(w[j]) if self.constraint != L1_BALL else 0.0
        if self.constraint == SIMPLEX:
            excess = fabs(excess)
        return excess <= FEASIBILITY_TOLERANCE * size

    cdef void write_thresholds(
        self, const double* point, double multiplier, double* thresholds
    ) noexcept nogil:
        """Write the largest slope of the non-smooth term along each coefficient."""
        cdef double norm, threshold
        cdef Py_ssize_t g, j
        for j from 0 <= j < self.size by LANES:
            store(thresholds + j, self.load_thresholds(multiplier, j), LANES)
        for g in range(self.group_count):
            norm = self.compute_group_norm(point, g)
            threshold = self.l1 * self.group_weights[g]
            for j in self.group_members[self.group_starts[g]:self.group_starts[g + 1]]:
                thresholds[j] = threshold * (fabs(point[j]) / norm if norm else 1.0)

    cdef Interval compute_subdifferential(
        self, const double* point, double multiplier, double threshold, Py_ssize_t j
    ) noexcept nogil:
        """Return the values of v[j] at which point[j] may be optimal.

        `threshold` is entry j of `write_thresholds`.
        """
        cdef SeparableTerms terms = self.get_terms(multiplier)
        cdef double w = point[j]
        cdef double gradient = self.l2 * self.get_weight(j) * w - terms.linear
        gradient += terms.center_weight * (w - self.get_center(j))
        cdef double low = gradient + (threshold if w > 0.0 else -threshold)
        cdef double high = gradient + (-threshold if w < 0.0 else threshold)
        return Interval(
            -INFINITY if w == self.get_lower(j) else low,
            INFINITY if w == self.get_upper(j) else high,
        )

    cdef double compute_set_radius(self, const double* point) noexcept nogil:
        """Bound how far a ball, an L1 ball or a simplex lets one coefficient move."""
        cdef double below = 0.0, above = 0.0
        cdef Py_ssize_t j
        if self.constraint != SIMPLEX:
            return 2 * self.constraint_bound if self.constraint else INFINITY
        for j in range(self.size):
            below += point[j] - self.get_lower(j)
            above += self.get_upper(j) - point[j]
        return min(below, above)

    cdef double estimate_error_cost(
        self,
        double error,
        double radius,
        double weight,
        double multiplier,
        double objective,
    ) noexcept nogil:
        """Return about what an error in one entry of v adds to the gap."""
        cdef double quadratic = self.get_weighted_terms(multiplier, weight).quadratic
        cdef double limit = objective / (self.l1 * weight)
        return error * min(radius, limit, 0.5 * error / quadratic)

    cdef DualShrinkage choose_shrinkage(
        self,
        const double* w,
        IntervalVector v,
        double multiplier,
        double objective,
        double tolerance,
    ) noexcept nogil:
        """Return a factor that makes h*(factor·v) finite, and the gap small."""
        cdef DualShrinkage shrunk, unscaled = DualShrinkage(1.0, INFINITY)
        cdef double adjusted = multiplier
        # Up to this weight the l2 term is 0 or underflows, so it bounds no entry.
        cdef double max_weight = DBL_MIN / self.l2 if self.l2 else 0.0
        if self.get_terms(multiplier).quadratic > 0.0:
            if self.min_weight <= max_weight:
                unscaled.factor = self.compute_dual_scaling(v, &adjusted, max_weight)
                if self.constraint != SIMPLEX:
                    adjusted = max(adjusted, multiplier)
            unscaled.gap = self.compute_gap(w, v, unscaled.factor, adjusted, objective)
            if unscaled.gap <= tolerance or not (self.l1 or self.constraint):
                return unscaled
        # l1 or the set may bound v far better than a weak l2 does.
        shrunk.factor = self.compute_dual_scaling(v, &multiplier, INFINITY)
        shrunk.gap = self.compute_gap(w, v, shrunk.factor, multiplier, objective)
        # Shrinking also raises the loss gap, by about as much as the penalty's.
        if unscaled.gap <= shrunk.gap * (1.0 if shrunk.factor == 1.0 else 4.0):
            return unscaled
        return shrunk

    cdef double compute_dual_scaling(
        self, IntervalVector v, double* multiplier, double max_weight
    ) noexcept nogil:
        """Adjust the multiplier, and return a factor on v, so that h*(v) is finite.

        Coefficients with a weight above `max_weight` are left to l2.
        """
        cdef DualExcess excess = DualExcess(0.0, 0.0, 1.0)
        cdef Norm norm
        cdef vec sizes
        cdef double size, weight
        cdef Py_ssize_t g, j, start
        if self.constraint == SIMPLEX:
            return self.compute_simplex_scaling(v, multiplier, max_weight)
        for start from 0 <= start < self.size * (not self.group_count) by LANES:
            sizes = load(v.errors + start, LANES) * splat(v.error_factor)
            sizes += vec_abs(load(v.values + start, LANES))
            sizes *= splat(1.0 + EXCESS_MARGIN)
            if not any_less(splat(self.l1) * self.load_weights(start), sizes):
                continue
            for j in range(start, start + LANES):
                weight = self.get_weight(j)
                if weight <= max_weight:
                    size = get_unbounded_size(self, &v, j)
                    add_excess(&excess, size, self.l1 * weight)
        for g in range(self.group_count):
            weight, norm = self.group_weights[g], Norm(0.0, 0.0)
            for j in self.group_members[self.group_starts[g]:self.group_starts[g + 1]]:
                add_to_norm(&norm, get_unbounded_size(self, &v, j))
            if weight <= max_weight:
                add_excess(&excess, get_norm(norm), self.l1 * weight)
        if self.constraint == BALL:
            multiplier[0] = sqrt(excess.square) / self.constraint_bound
        elif self.constraint == L1_BALL:
            multiplier[0] = excess.largest
        return 1.0 if self.constraint else excess.factor

    cdef double compute_simplex_scaling(
        self, IntervalVector v, double* multiplier, double max_weight
    ) noexcept nogil:
        """Find the largest factor that leaves a multiplier within every threshold.

        This is Dinkelbach's method on the pairs of an entry that is unbounded above
        and one that is unbounded below.
        """
        cdef Interval feasible, entries = Interval(0.0, 0.0), thresholds = entries
        cdef double entry, error, threshold, width, factor = 1.0
        cdef Py_ssize_t j
        while True:
            feasible = Interval(-INFINITY, INFINITY)
            for j in range(self.size):
                if self.get_weight(j) > max_weight:
                    continue
                error = v.error_factor * v.errors[j]
                threshold = self.l1 * self.get_weight(j)
                entry = v.values[j] + error
                if self.get_upper(j) == INFINITY:
                    if factor * entry - threshold > feasible.low:
                        feasible.low = factor * entry - threshold
                        entries.high, thresholds.high = entry, threshold
                entry = v.values[j] - error
                if self.get_lower(j) == -INFINITY:
                    if factor * entry + threshold < feasible.high:
                        feasible.high = factor * entry + threshold
                        entries.low, thresholds.low = entry, threshold
            width = entries.high - entries.low
            threshold = thresholds.high + thresholds.low
            if not (feasible.low > feasible.high and 0.0 <= threshold / width < factor):
                break
            factor = threshold / width
        multiplier[0] = clamp(
            multiplier[0],
            feasible.low + EXCESS_MARGIN * factor * fabs(entries.high),
            feasible.high - EXCESS_MARGIN * factor * fabs(entries.low),
        )
        return factor

    cdef double compute_gap(
        self,
        const double* w,
        IntervalVector v,
        double factor,
        double multiplier,
        double objective,
    ) noexcept nogil:
        """Bound the gap for factor·v from above, given an upper bound on F*."""
        cdef Py_ssize_t g
        cdef double extent = self.evaluate_constraint(w)
        cdef GapSums sums = GapSums(w, v, factor, multiplier, objective, 0.0, 0.0)
        sums.gap = multiplier * (self.constraint_bound - extent)
        if self.constraint == BALL:
            sums.gap *= 0.5 * (self.constraint_bound + extent)
            sums.term_size = multiplier * self.constraint_bound * self.constraint_bound
        add_separable_gaps(self, &sums)
        for g in range(self.group_count):
            if not self.is_separable_group(g):
                add_group_gap(self, &sums, g)
        return sums.gap + 2 * DBL_EPSILON * sums.term_size


cdef Buffer copy_to_buffer(values, dtype):
    cdef Buffer buffer = Buffer(len(values))
    buffer.array().view(dtype)[:len(values)] = values
    return buffer


cdef inline void add_to_norm(Norm* norm, double x) noexcept nogil:
    norm.square += x * x
    norm.scaled_square += (UNDERFLOW_SCALE * x) * (UNDERFLOW_SCALE * x)


cdef inline double get_norm(Norm norm) noexcept nogil:
    if norm.square < MIN_SQUARE:
        return norm.scaled_square and sqrt(norm.scaled_square) / UNDERFLOW_SCALE
    return sqrt(norm.square)


cdef inline double get_unbounded_size(
    Penalty penalty, const IntervalVector* v, Py_ssize_t j
) noexcept nogil:
    """Return the largest part of v[j] that points where w[j] has no bound."""
    cdef double size = 0.0, error = v.error_factor * v.errors[j]
    if not penalty.is_bounded:
        return fabs(v.values[j]) + error
    if penalty.get_upper(j) == INFINITY:
        size = max(size, error + v.values[j])
    if penalty.get_lower(j) == -INFINITY:
        size = max(size, error - v.values[j])
    return size


cdef inline void add_excess(
    DualExcess* excess, double size, double threshold
) noexcept nogil:
    size *= 1.0 + EXCESS_MARGIN
    if size > threshold:
        excess.square += (size - threshold) * (size - threshold)
        excess.largest = max(excess.largest, size - threshold)
        excess.factor = min(excess.factor, threshold / size)


cdef inline double get_argument(
    Penalty penalty, const GapSums* sums, const SeparableTerms* terms, Py_ssize_t j
) noexcept nogil:
    """Return the coefficient of -w[j] in the Lagrangian."""
    cdef double argument = sums.factor * sums.v.values[j] + terms.linear
    return argument + terms.center_weight * penalty.get_center(j)


cdef inline double get_error(const GapSums* sums, Py_ssize_t j) noexcept nogil:
    return sums.factor * sums.v.error_factor * sums.v.errors[j]


cdef inline vec compute_norm_limits(const GapSums* sums, vec slope) noexcept nogil:
    """Return sizes that cost more than the objective, so they cannot be optimal."""
    cdef vec limits = splat(2 * sums.objective) / slope
    return select_less(splat(0.0), slope, limits, splat(INFINITY))


cdef void add_separable_gaps(Penalty penalty, GapSums* sums) noexcept nogil:
    cdef SeparableTerms terms = penalty.get_terms(sums.multiplier)
    cdef const double* group_flags = penalty.group_flags if penalty.l1 else NULL
    cdef EntryGap entry
    cdef vec argument, error, flags, lower_end, upper_end, zero = splat(0.0)
    cdef vec gap = zero, term_size = zero, w_size = zero
    cdef vec limit = compute_norm_limits(sums, splat(penalty.l1))
    cdef Py_ssize_t j, index
    entry.quadratic, entry.threshold = splat(terms.quadratic), splat(terms.threshold)
    entry.inverse_quadratic = splat(1.0 / terms.quadratic)
    for j from 0 <= j < penalty.size by LANES:
        entry.w = load(sums.w + j, LANES)
        argument = splat(sums.factor) * load(sums.v.values + j, LANES)
        argument += penalty.load_linear_terms(&terms, j)
        error = splat(sums.factor * sums.v.error_factor)
        error *= load(sums.v.errors + j, LANES)
        if group_flags:  # Zeros add nothing.
            flags = load(group_flags + j, LANES)
            entry.w = select_less(zero, flags, zero, entry.w)
            argument = select_less(zero, flags, zero, argument)
            error = select_less(zero, flags, zero, error)
        if penalty.weights:
            entry.threshold = penalty.load_thresholds(sums.multiplier, j)
        flags = select_less(
            vec_abs(argument) + error, entry.threshold, vec_abs(entry.w), splat(1.0)
        )
        if not any_less(zero, flags):
            continue
        if penalty.weights:
            entry.quadratic = penalty.load_quadratic_terms(sums.multiplier, j)
            entry.inverse_quadratic = splat(1.0) / entry.quadratic
            limit = splat(penalty.l1) * penalty.load_weights(j)
            limit = compute_norm_limits(sums, limit)
        index = j & penalty.bounds.mask
        entry.lower = vec_max(load(penalty.bounds.lower + index, LANES), -limit)
        entry.upper = vec_min(load(penalty.bounds.upper + index, LANES), limit)
        # The gap is convex in v, so an end of the interval is the worst.
        lower_end = compute_entry_gap(&entry, argument - error, &term_size)
        upper_end = compute_entry_gap(&entry, argument + error, &term_size)
        gap += select_less(zero, flags, vec_max(lower_end, upper_end), zero)
        w_size += vec_abs(entry.w)
    sums.gap += reduce_sum(gap)
    sums.term_size += reduce_sum(term_size)
    if penalty.constraint != BALL:
        sums.term_size += fabs(sums.multiplier) * reduce_sum(w_size)


cdef inline vec compute_entry_gap(
    const EntryGap* entry, vec argument, vec* term_size
) noexcept nogil:
    cdef vec w = entry.w, zero = splat(0.0)
    cdef vec excess = soft_threshold(argument, entry.threshold)
    cdef vec maximizer = excess * entry.inverse_quadratic
    maximizer = select_less(zero, vec_abs(excess), maximizer, zero)
    maximizer = clip(maximizer, entry.lower, entry.upper)
    # Without a quadratic, only rounding in `compute_dual_scaling` makes it infinite.
    cdef vec finite = select_less(
        vec_abs(maximizer),
        splat(INFINITY),
        maximizer,
        clip(zero, entry.lower, entry.upper),
    )
    maximizer = select_less(zero, entry.quadratic, maximizer, finite)
    term_size[0] += vec_abs((maximizer - w) * argument)
    argument -= splat(0.5) * entry.quadratic * (maximizer + w)
    argument *= maximizer - w
    return argument - entry.threshold * (vec_abs(maximizer) - vec_abs(w))


cdef double compute_radial_gap(
    const SeparableTerms* terms, double w, double argument, vec limit
) noexcept nogil:
    """Return the gap of one coefficient between 0 and `limit`, with its rounding."""
    cdef vec gap, term_size = splat(0.0)
    cdef EntryGap entry
    entry.quadratic, entry.threshold = splat(terms.quadratic), splat(terms.threshold)
    entry.inverse_quadratic = splat(1.0 / terms.quadratic)
    entry.w, entry.lower, entry.upper = splat(w), splat(0.0), limit
    gap = compute_entry_gap(&entry, splat(argument), &term_size)
    return get_lane(gap + splat(2 * DBL_EPSILON) * term_size, 0)


cdef inline void add_group_gap(
    Penalty penalty, GapSums* sums, Py_ssize_t g
) noexcept nogil:
    """Add the gap of quadratic·‖w‖²/2 + threshold·‖w‖ on a cone.

    The maximiser in the conjugate is a multiple of the argument's projection on the
    cone, and its norm solves the problem of one coefficient.
    """
    cdef const Py_ssize_t* members = penalty.group_members + penalty.group_starts[g]
    cdef Py_ssize_t j, count = penalty.group_starts[g + 1] - penalty.group_starts[g]
    cdef double weight = penalty.get_weight(members[0])
    cdef SeparableTerms terms = penalty.get_weighted_terms(sums.multiplier, weight)
    cdef Norm w_norm = Norm(0.0, 0.0), widened = w_norm, projected = w_norm
    cdef double argument, error, lower, upper, exact_gap
    cdef double product = 0.0, product_error = 0.0, error_square = 0.0
    cdef double rounding = DBL_EPSILON * (2 + sqrt(count))  # of a sum over the members
    terms.threshold = penalty.l1 * penalty.group_weights[g]
    for j in members[:count]:
        argument, error = get_argument(penalty, sums, &terms, j), get_error(sums, j)
        lower, upper = penalty.get_lower(j), penalty.get_upper(j)
        add_to_norm(&w_norm, sums.w[j])
        add_to_norm(
            &widened,
            max(min(argument + error, upper), -max(argument - error, lower), 0.0),
        )
    cdef double largest_norm = get_norm(widened) * (1.0 + rounding)
    if w_norm.scaled_square == 0.0 and largest_norm <= terms.threshold:
        return
    for j in members[:count]:
        argument, error = get_argument(penalty, sums, &terms, j), get_error(sums, j)
        add_to_norm(
            &projected, clamp(argument, penalty.get_lower(j), penalty.get_upper(j))
        )
        product += argument * sums.w[j]
        product_error += (error + rounding * fabs(argument)) * fabs(sums.w[j])
        error_square += error * error
    cdef double w = get_norm(w_norm), norm = get_norm(projected)
    cdef vec limit = compute_norm_limits(sums, splat(terms.threshold))
    cdef double gap = compute_radial_gap(&terms, w, largest_norm, limit)
    gap += largest_norm * w - product + product_error
    if terms.quadratic > 0.0:
        # The root of the gap is Lipschitz in v, so errors are of second order.
        exact_gap = compute_radial_gap(&terms, w, norm, splat(INFINITY))
        exact_gap += (1.0 + 2 * rounding) * norm * w - product
        error = (sqrt(error_square) + rounding * norm) / sqrt(2 * terms.quadratic)
        if isfinite(exact_gap):
            gap = min(gap, (sqrt(max(0.0, exact_gap)) + error) ** 2)
    sums.gap += gap + 2 * rounding * largest_norm * w
