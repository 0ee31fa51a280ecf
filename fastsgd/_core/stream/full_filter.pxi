# The filter with a full covariance, which the experts share up to their gains.
#
# The prior and l2 enter as pseudo-observations of single coefficients, whenever the
# amounts that the covariance includes are out of date. Only its lower triangle and the
# square tiles on its diagonal are kept up to date.

# A pseudo-observation is postponed while it would change a coefficient by less than
# this fraction over √steps, which is below its standard error.
cdef double SYNCHRONIZATION_TOLERANCE = 0.5


cdef inline double* get_covariance_row(
    const Filter* state, Py_ssize_t j, Py_ssize_t c
) noexcept nogil:
    return state.covariance + (c * state.width + j) * state.width


cdef inline Py_ssize_t get_tile_start(size_t j) noexcept nogil:
    return j - j % <size_t>max(4, <Py_ssize_t>LANES)


cdef inline Py_ssize_t get_tile_stop(size_t j) noexcept nogil:
    return get_tile_start(j) + max(4, <Py_ssize_t>LANES)


cdef inline void multiply_covariance(
    const double* covariance,
    Py_ssize_t size,
    Py_ssize_t width,
    const double* x,
    double* out,
) noexcept nogil:
    """Multiply four rows at a time; each class has zero rows up to `width`."""
    cdef Py_ssize_t i, j, row
    cdef vec[4] sums, factors
    cdef vec entry, transposed
    for j from 0 <= j < size by 4:
        for row in range(4):
            sums[row], factors[row] = splat(0.0), splat(x[j + row])
        for i from 0 <= i < get_tile_start(j) by LANES:
            transposed = load(out + i, LANES)
            for row in range(4):
                entry = load(covariance + (j + row) * width + i, LANES)
                sums[row] = madd(entry, load(x + i, LANES), sums[row])
                transposed = madd(entry, factors[row], transposed)
            store(out + i, transposed, LANES)
        for i from get_tile_start(j) <= i < get_tile_stop(j) by LANES:
            for row in range(4):
                entry = load(covariance + (j + row) * width + i, LANES)
                sums[row] = madd(entry, load(x + i, LANES), sums[row])
        reduce_four_sums(sums, out + j, 1)


cdef void read_covariance_row(
    const Filter* state, Py_ssize_t j, Py_ssize_t c, double* out
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(state.dim + 1):
        out[i] = get_covariance_row(state, max(i, j), c)[min(i, j)]


cdef void score_full(Filter* state, Py_ssize_t c) noexcept nogil:
    """Write the experts' scores, less the initial point's, and their variances."""
    cdef ScoreUpdate* update = &state.updates[c]
    cdef const double* values = state.entries.values
    cdef const double* covariance = get_covariance_row(state, 0, c)
    cdef const double* block = get_block(state, 0, c)
    cdef double* direction = state.directions + c * state.width
    cdef Py_ssize_t i, j, e, count, size = state.dim + 1, stride = state.record_size
    cdef double variance, sensitivity = 0.0
    cdef vec even, odd, gains
    multiply_covariance(covariance, size, state.width, values, direction)
    for j in range(state.dim):
        sensitivity += (
            direction[j] * block[j * stride + PRECISION] * block[j * stride + EXPERTS]
        )
    update.prior_sensitivity = sensitivity
    variance = compute_dot(direction, values, size)
    for e from 0 <= e < EXPERT_COUNT by LANES:
        count, even, odd = count_lanes(e, EXPERT_COUNT), splat(0.0), splat(0.0)
        for i in range(size):
            even, odd = odd, madd(
                splat(values[i]), load(block + i * stride + EXPERTS + e, count), even
            )
        store(&update.score[e], even + odd, count)
        gains = load(&state.gains[e], count)
        store(&update.variance[e], splat(variance) * gains, count)


cdef void apply_observation(
    Filter* state, Py_ssize_t c, const double* steps, double shrinkage
) noexcept nogil:
    """With u the direction, add steps·u to the experts and -shrinkage·u·uᵀ to P."""
    cdef double* direction = state.directions + c * state.width
    cdef double* experts = get_block(state, 0, c) + EXPERTS
    cdef double* covariance = get_covariance_row(state, 0, c)
    cdef double root = sqrt(fabs(shrinkage)), sign = copysign(1.0, -shrinkage)
    cdef Py_ssize_t j, e, count, size = state.dim + 1, width = state.width
    cdef Py_ssize_t i, row, stride = state.record_size
    cdef double* entry
    cdef vec[4] factors
    cdef vec step
    for e from 0 <= e < EXPERT_COUNT by LANES:
        count = count_lanes(e, EXPERT_COUNT)
        step = load(steps + e, count)
        for j in range(size):
            store(
                experts + j * stride + e,
                madd(splat(direction[j]), step, load(experts + j * stride + e, count)),
                count,
            )
    if not shrinkage:
        return
    for j from 0 <= j < size by LANES:  # Equal factors keep P exactly symmetric.
        store(direction + j, load(direction + j, LANES) * splat(root), LANES)
    for j from 0 <= j < size by 4:
        for row in range(4):
            factors[row] = splat(sign * direction[j + row])
        for i from 0 <= i < get_tile_stop(j) by LANES:
            step = load(direction + i, LANES)
            for row in range(4):
                entry = covariance + (j + row) * width + i
                store(entry, madd(factors[row], step, load(entry, LANES)), LANES)


cdef void update_full(Filter* state, Py_ssize_t c) noexcept nogil:
    cdef ScoreUpdate* update = &state.updates[c]
    cdef double[EXPERT_COUNT] steps
    cdef Py_ssize_t e
    for e in range(EXPERT_COUNT):
        steps[e] = -state.gains[e] * update.derivative[e]
    cdef double leverage = update.curvature * update.variance[0]
    apply_observation(state, c, steps, update.curvature / (1.0 + leverage))


cdef inline double get_pending_l2(const Filter* state, Py_ssize_t j) noexcept nogil:
    cdef const FilterStatistics* statistics = &state.statistics
    cdef double weight = statistics.penalty_weight - statistics.inherited_weight
    cdef vec unit = splat(get_unit(state, j) if j < state.dim else 0.0)
    return get_lane(normalize_penalty(weight * state.l2, unit, unit), 0)


cdef void synchronize_prior(Filter* state, Py_ssize_t j, Py_ssize_t c) noexcept nogil:
    """Bring the prior and l2 of one coefficient up to date."""
    cdef double* block = get_block(state, j, c)
    cdef double* applied_l2 = state.applied_l2 + c * state.width + j
    cdef double variance = get_covariance_row(state, j, c)[j]
    cdef double initial, expert_l2, change
    cdef double prior = get_lane(
        compute_prior(state, splat(get_base_prior(state, j)), splat(block[EXPERTS])), 0
    ) - block[PRECISION]
    cdef double l2 = max(0.0, get_pending_l2(state, j) - applied_l2[0])
    cdef double[EXPERT_COUNT] steps
    cdef Py_ssize_t e
    change = (fabs(prior) + l2) * variance * sqrt(state.statistics.steps + 1.0)
    if not (variance > 0.0 and change > SYNCHRONIZATION_TOLERANCE):
        return
    if is_inherited_only(state, j):
        return
    # At most doubling the variance keeps P positive definite despite rounding, and a
    # bounded reduction keeps the subtraction accurate.
    prior = clamp(prior, -0.5 / variance, MAX_LEVERAGE / variance)
    l2 = min(l2, MAX_LEVERAGE / variance)
    initial = get_initial_coefficient(state, j, c)
    for e in range(EXPERT_COUNT):
        expert_l2 = state.gains[e] * l2
        steps[e] = -((prior + expert_l2) * block[EXPERTS + e] + expert_l2 * initial) / (
            1.0 + (prior + expert_l2) * variance
        )
    block[PRECISION] += prior
    applied_l2[0] += l2
    read_covariance_row(state, j, c, state.directions + c * state.width)
    apply_observation(state, c, steps, (prior + l2) / (1.0 + (prior + l2) * variance))


cdef void synchronize_priors(Filter* state) noexcept nogil:
    """Update one column in turn, or all of them if the prior has changed by half."""
    cdef FilterStatistics* statistics = &state.statistics
    cdef Py_ssize_t j, c, start = <int64_t>statistics.steps % (state.dim + 1)
    cdef Py_ssize_t stop = start + 1
    if not 0.5 < state.base_prior / statistics.synchronized_prior < 2.0:
        start, stop, statistics.synchronized_prior = 0, state.dim + 1, state.base_prior
    for c in range(state.n_scores):
        for j in range(start, stop):
            synchronize_prior(state, j, c)


cdef void scale_covariance(
    Filter* state, Py_ssize_t j, Py_ssize_t c, double factor
) noexcept nogil:
    """Multiply row j and column j by `factor`."""
    cdef Py_ssize_t i
    for i in range(state.dim + 1):
        get_covariance_row(state, j, c)[i] *= factor
        get_covariance_row(state, i, c)[j] *= factor


cdef void reset_covariance(
    Filter* state, Py_ssize_t j, Py_ssize_t c, double precision
) noexcept nogil:
    """Make a coefficient independent of the others, with this precision from data."""
    cdef double prior = get_base_prior(state, j), l2 = get_pending_l2(state, j)
    scale_covariance(state, j, c, 0.0)
    get_covariance_row(state, j, c)[j] = 1.0 / (prior + l2 + precision)
    get_block(state, j, c)[PRECISION] = prior
    state.applied_l2[c * state.width + j] = l2
