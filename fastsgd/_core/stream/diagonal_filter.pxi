# The filter with a diagonal covariance, in the form of FTRL-Proximal.
#
# A coefficient is a function of its precision and linear term, the prior and the
# penalties. So a row changes only its own columns, and l1 gives exact zeros.

# The posterior under Student's t can have two modes. Beyond about 10 standard errors,
# the one near the data's estimate is the higher; twice that allows for heavy tails.
cdef double TAIL_MODE_Z_SCORE = 20.0
# That mode is only taken below this precision per row. In denser columns, one outlier
# in y would give all of them a large z-score at once.
cdef double MAX_RARE_PRECISION = 0.01


# Each function works on LANES columns at once, which `columns` lists.

cdef inline vec select_penalized(
    const Filter* state, const int64_t* columns, vec penalized, vec intercept
) noexcept nogil:
    return select_less(load_indices(columns), splat(state.dim), penalized, intercept)


cdef inline vec get_base_priors(
    const Filter* state, const int64_t* columns
) noexcept nogil:
    cdef vec intercept_prior = splat(get_base_prior(state, state.dim))
    return select_penalized(state, columns, splat(state.base_prior), intercept_prior)


cdef inline vec gather_model_values(
    const Filter* state,
    const double* values,
    const int64_t* columns,
    Py_ssize_t c,
    Py_ssize_t mask,
) noexcept nogil:
    """Read an array in the model's layout. The intercept's lanes are arbitrary."""
    cdef int64_t[MAX_LANES] indices
    cdef Py_ssize_t lane
    for lane in range(LANES):
        indices[lane] = mask & get_model_index(
            state, min(columns[lane], state.dim - 1), c
        )
    return gather(values, make_offsets(indices, 1))


cdef inline vec gather_initial_coefficients(
    const Filter* state, const int64_t* columns, Py_ssize_t c, vec unit
) noexcept nogil:
    """Return the prior means in normalized units, and 0 for the intercept."""
    if not state.initial_coefficients:
        return splat(0.0)
    cdef vec w = gather_model_values(state, state.initial_coefficients, columns, c, -1)
    return select_penalized(state, columns, w / unit, splat(0.0))


cdef inline vec approximate_mode(
    const Filter* state, vec base_prior, vec precision, vec term
) noexcept nogil:
    """Return the first expert's displacement at which to reweight the prior."""
    cdef vec z, threshold, prior = base_prior
    # The quadratic model of any other loss is only valid near the current point.
    if state.loss.kind == LossKind.SQUARED_ERROR:
        z = term * splat(state.inverse_deviation / TAIL_MODE_Z_SCORE)
        threshold = precision * splat(state.prior_unit)
        prior = select_less(threshold, z * z, splat(0.0), base_prior)
        prior = select_less(splat(0.0), threshold, prior, base_prior)
        threshold = splat(MAX_RARE_PRECISION * state.statistics.penalty_weight)
        prior = select_less(precision, threshold, prior, base_prior)
    return term / (precision + prior)


cdef vec compute_inherited_terms(
    const Filter* state, const int64_t* columns, Py_ssize_t c, vec l2, vec* precision
) noexcept nogil:
    """Return the linear terms that make the initial point optimal for its own rows."""
    cdef const FilterStatistics* statistics = &state.statistics
    cdef lane_offsets records = make_offsets(columns, state.record_size)
    cdef vec unit = gather_units(state, records), zero = splat(0.0)
    cdef vec initial = gather_initial_coefficients(state, columns, c, unit)
    cdef double weight = statistics.inherited_weight
    if statistics.inherited_precision > 0.0:  # See `is_inherited_only`.
        precision[0] = select_less(
            zero,
            gather(state.records + UNIT, records),
            precision[0],
            # A projection needs every variance above 0.
            splat(statistics.inherited_precision if state.projection else MAX_PENALTY),
        )
    cdef vec l1 = normalize_penalty(weight * state.l1, unit, splat(1.0))
    return madd(
        normalize_penalty(weight * state.l2, unit, unit) - l2,
        initial,
        select_less(zero, vec_abs(initial), multiply_by_sign(l1, initial), zero),
    )


cdef inline void estimate_unconstrained(
    const Filter* state,
    const int64_t* columns,
    Py_ssize_t c,
    Estimates* estimates,
    Py_ssize_t expert_count,
) noexcept nogil:
    """Write the posterior mode and variance without the threshold of l1 and the set."""
    cdef const double* block = get_block(state, 0, c)
    cdef lane_offsets records = make_offsets(columns, state.record_size)
    cdef vec precision = gather(block + PRECISION, records), inherited_precision
    cdef vec term = gather(block + EXPERTS, records), variance, unit
    cdef vec prior = get_base_priors(state, columns)
    cdef vec l2 = splat(0.0), shift = splat(0.0)
    cdef Py_ssize_t e
    prior = compute_prior(state, prior, approximate_mode(state, prior, precision, term))
    estimates.prior = prior
    if state.l2:
        unit = select_penalized(state, columns, gather_units(state, records), l2)
        l2 = normalize_penalty(state.statistics.penalty_weight * state.l2, unit, unit)
    if state.initial_coefficients:
        inherited_precision = precision
        shift = compute_inherited_terms(state, columns, c, l2, &inherited_precision)
        precision = inherited_precision
    for e in range(expert_count):
        if e:
            term = gather(block + EXPERTS + e, records)
        variance = splat(1.0) / madd(
            precision, splat(state.inverse_gains[e]), prior + l2
        )
        estimates.variance[e] = variance
        estimates.displacement[e] = variance * (term + shift)


cdef void apply_separable_terms(
    const Filter* state, const int64_t* columns, Py_ssize_t c, Estimates* estimates
) noexcept nogil:
    """Apply l1 and the box to the estimates."""
    cdef vec unit = gather_units(state, make_offsets(columns, state.record_size))
    cdef vec initial = gather_initial_coefficients(state, columns, c, unit)
    cdef vec w, lower = splat(-INFINITY), upper = splat(INFINITY)
    cdef vec l1 = normalize_penalty(
        state.statistics.penalty_weight * state.l1, unit, splat(1.0)
    )
    cdef const Bounds* bounds = state.bounds
    cdef Py_ssize_t e
    if bounds:
        lower = gather_model_values(state, bounds.lower, columns, c, bounds.mask) / unit
        upper = gather_model_values(state, bounds.upper, columns, c, bounds.mask) / unit
    for e in range(state.expert_count):
        w = estimates.displacement[e] + initial
        w = clip(soft_threshold(w, l1 * estimates.variance[e]), lower, upper)
        estimates.displacement[e] = select_penalized(
            state, columns, w - initial, estimates.displacement[e]
        )


cdef void read_projected_points(
    const Filter* state, const int64_t* columns, Py_ssize_t c, Estimates* estimates
) noexcept nogil:
    cdef vec w, unit = gather_units(state, make_offsets(columns, state.record_size))
    cdef vec initial = gather_initial_coefficients(state, columns, c, unit)
    cdef Py_ssize_t e
    for e in range(state.expert_count):
        w = gather_model_values(
            state, state.projected + e * state.model_size, columns, c, -1
        )
        estimates.displacement[e] = select_penalized(
            state, columns, w / unit - initial, estimates.displacement[e]
        )


cdef inline void estimate_coefficients(
    const Filter* state,
    const int64_t* columns,
    Py_ssize_t c,
    Estimates* estimates,
    Py_ssize_t expert_count,
) noexcept nogil:
    estimate_unconstrained(state, columns, c, estimates, expert_count)
    if state.projection:
        read_projected_points(state, columns, c, estimates)
    elif state.l1 or state.bounds:
        apply_separable_terms(state, columns, c, estimates)


cdef double estimate_column(
    const Filter* state, Py_ssize_t j, Py_ssize_t c, double* displacements
) noexcept nogil:
    """Write each expert's displacement of one coefficient, and return its prior."""
    cdef int64_t[MAX_LANES] columns
    cdef Estimates estimates
    cdef Py_ssize_t lane, e
    for lane in range(LANES):
        columns[lane] = j
    estimate_coefficients(state, columns, c, &estimates, state.expert_count)
    for e in range(state.expert_count):
        displacements[e] = get_lane(estimates.displacement[e], 0)
    return get_lane(estimates.prior, 0)


cdef inline Estimates* get_estimates(Filter* state, Py_ssize_t c) noexcept nogil:
    return state.entries.estimates + c * ((state.entries.size + LANES - 1) // LANES)


cdef inline void score_diagonal(
    Filter* state, Py_ssize_t c, Py_ssize_t expert_count
) noexcept nogil:
    """Write the experts' scores, less the initial point's, and their variances."""
    cdef Entries* entries = &state.entries
    cdef Estimates* estimates = get_estimates(state, c)
    cdef vec[EXPERT_COUNT] scores, variances
    cdef vec x, sensitivity = splat(0.0)
    cdef Py_ssize_t i, e
    for e in range(expert_count):
        scores[e] = variances[e] = splat(0.0)
    for i from 0 <= i < entries.size by LANES:
        estimate_coefficients(state, entries.columns + i, c, estimates, expert_count)
        x = load(entries.values + i, LANES)
        for e in range(expert_count):
            scores[e] = madd(x, estimates.displacement[e], scores[e])
            variances[e] = madd(x * x, estimates.variance[e], variances[e])
        x = select_penalized(state, entries.columns + i, x, splat(0.0))
        sensitivity = madd(
            x * estimates.displacement[0],
            estimates.prior * estimates.variance[0],
            sensitivity,
        )
        estimates += 1
    for e in range(expert_count, EXPERT_COUNT):
        scores[e], variances[e] = scores[0], variances[0]
    reduce_four_sums(scores, state.updates[c].score, 1)
    reduce_four_sums(variances, state.updates[c].variance, 1)
    state.updates[c].prior_sensitivity = reduce_sum(sensitivity)


cdef bint widen_priors(Filter* state) noexcept nogil:
    """Reweight the priors at the coefficients that the step would give, for one score.

    A large residual then goes to the rare columns of its row, since a diagonal
    covariance could not take it back from the others later. Returns whether the step
    has to be solved again.
    """
    cdef ScoreUpdate* update = state.updates
    cdef Estimates* estimates = get_estimates(state, 0)
    cdef double previous_variance = update.variance[0]
    cdef vec x, prior, variance, decrease
    cdef Py_ssize_t i, e
    if not fabs(update.derivative[0] * previous_variance * state.tail_factor) > 1.0:
        return False
    for i from 0 <= i < state.entries.size by LANES:
        x = load(state.entries.values + i, LANES)
        prior = compute_prior(
            state,
            get_base_priors(state, state.entries.columns + i),
            estimates.displacement[0]
            - estimates.variance[0] * x * splat(update.derivative[0]),
        )
        prior = vec_min(prior, estimates.prior)
        decrease, estimates.prior = estimates.prior - prior, prior
        for e in range(state.expert_count):
            variance = estimates.variance[e]
            estimates.variance[e] = variance / (splat(1.0) - variance * decrease)
            update.variance[e] += reduce_sum(x * x * (estimates.variance[e] - variance))
        estimates += 1
    return update.variance[0] > previous_variance


cdef void update_diagonal(Filter* state, Py_ssize_t c) noexcept nogil:
    cdef Entries* entries = &state.entries
    cdef const ScoreUpdate* update = &state.updates[c]
    cdef const Estimates* estimates = get_estimates(state, c)
    cdef double* block = get_block(state, 0, c)
    cdef Py_ssize_t i, e
    cdef lane_offsets records
    cdef vec x, other_variance, increment, step, term
    cdef vec curvature = splat(update.curvature), variance = splat(update.variance[0])
    for i from 0 <= i < entries.size by LANES:
        x = load(entries.values + i, LANES)
        records = make_offsets(entries.columns + i, state.record_size)
        # The uncertainty of the row's other coefficients acts as noise on this one.
        other_variance = positive_part(variance - x * x * estimates.variance[0])
        increment = curvature * x * x / madd(curvature, other_variance, splat(1.0))
        scatter_add(block + PRECISION, records, increment)
        for e in range(state.expert_count):
            step = x * splat(-update.derivative[e])
            term = madd(step, estimates.variance[e], estimates.displacement[e])
            term = madd(increment * splat(state.inverse_gains[e]), term, step)
            scatter_add(block + EXPERTS + e, records, term)
        estimates += 1


cdef void restart_diagonal_column(
    Filter* state, Py_ssize_t j, Py_ssize_t c, double variance, double retention
) noexcept nogil:
    """Move every expert to the mixture, and add `variance` as process noise.

    The penalties' weights are about to be multiplied by `retention`.
    """
    cdef double* block = get_block(state, j, c)
    cdef double[EXPERT_COUNT] displacements, subgradients
    cdef double displacement, subgradient
    cdef double prior = estimate_column(state, j, c, displacements)
    cdef Py_ssize_t e
    for e in range(state.expert_count):  # Of the penalties and the set.
        subgradients[e] = block[EXPERTS + e] - displacements[e] * (
            prior + block[PRECISION] * state.inverse_gains[e]
        )
    displacement = mix_experts(state, displacements)
    subgradient = retention * mix_experts(state, subgradients)
    block[PRECISION] /= 1.0 + variance * block[PRECISION]
    for e in range(state.expert_count):
        block[EXPERTS + e] = subgradient + displacement * (
            prior + block[PRECISION] * state.inverse_gains[e]
        )


cdef StepStatus project_expert(Filter* state, Py_ssize_t e) noexcept nogil:
    """Project an expert's unconstrained mode in the metric of its precisions."""
    cdef double* w = state.projected + e * state.model_size
    cdef double* mode = state.inverse_metric + state.model_size
    cdef double* inverse_metric = state.inverse_metric
    cdef double unit, min_variance = INFINITY
    cdef int64_t[MAX_LANES] columns
    cdef Estimates estimates
    cdef Py_ssize_t start, lane, j, c, index
    for start from 0 <= start < state.dim by LANES:
        for lane in range(LANES):
            columns[lane] = min(start + lane, state.dim)
        for c in range(state.n_scores):
            estimate_unconstrained(state, columns, c, &estimates, state.expert_count)
            if state.l1:
                apply_separable_terms(state, columns, c, &estimates)
            for lane in range(count_lanes(start, state.dim)):
                j = start + lane
                unit, index = get_unit(state, j), get_model_index(state, j, c)
                mode[index] = unit * (
                    get_lane(estimates.displacement[e], lane)
                    + get_initial_coefficient(state, j, c)
                )
                if not is_finite(mode[index]):
                    return DIVERGED
                mode[index] = clamp(mode[index], -MAX_PENALTY, MAX_PENALTY)
                inverse_metric[index] = clamp(
                    unit * unit * get_lane(estimates.variance[e], lane)
                    * state.prior_unit,
                    1.0 / MAX_PENALTY,
                    MAX_PENALTY,
                )
                min_variance = min(min_variance, inverse_metric[index])
    if (<Projection>state.projection).inverse_metric:
        memcpy(w, mode, state.model_size * sizeof(double))
    else:
        # For a Euclidean projection, each row takes one projected gradient step
        # towards the projection in the metric.
        for index in range(state.model_size):
            if inverse_metric[index]:
                w[index] += (mode[index] - w[index]) * (
                    min_variance / inverse_metric[index]
                )
    return (<Projection>state.projection).apply(w)
