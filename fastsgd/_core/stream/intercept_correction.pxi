# Keep the mean prediction calibrated through changes that the covariance omits.
#
# The intercept's own gain falls as 1 / events, so it would take about as many events
# as have occurred to undo each of them.

# Curvature corrections are collected until they could shift the score by this much, so
# that few rows pay for a pass over their entries.
cdef double MIN_CURVATURE_CORRECTION = 0.002
cdef double MAX_CURVATURE_CORRECTION = 1.0  # The expansion is invalid beyond it.
cdef double SKEWNESS_STEP = 0.125  # Of the finite difference, in units of the score.
# The mean sensitivity spans about the last 1 / this of the total curvature.
cdef double SENSITIVITY_GAIN = 64.0


cdef double compute_skewness(const Loss* loss, double score, double y) noexcept nogil:
    """Return the derivative of ln ℓ'', or 0 if the curvature underflows."""
    cdef vec lower, upper, zero = splat(0.0)
    cdef vec target = splat(y), z = splat(score), step = splat(SKEWNESS_STEP)
    compute_smoothed_derivative(loss, z - step, target, zero, zero, &lower)
    compute_smoothed_derivative(loss, z + step, target, zero, zero, &upper)
    cdef double skewness = get_lane((upper - lower) / ((upper + lower) * step), 0)
    return skewness if is_finite(skewness) else 0.0


cdef double compute_data_variance(Filter* state) noexcept nogil:
    """Return the part uᵀHu of the score's variance, for u = Px and the data's H."""
    cdef const Estimates* estimates = get_estimates(state, 0)
    cdef const double* precisions = get_block(state, 0, 0) + PRECISION
    cdef double u, prior, variance = state.updates.variance[0]
    cdef lane_offsets records
    cdef vec direction, total = splat(0.0)
    cdef Py_ssize_t i
    if state.covariance:
        for i in range(state.dim + 1):
            u = state.directions[i]
            prior = precisions[i * state.record_size] + state.applied_l2[i]
            variance -= u * prior * u
        return max(0.0, variance)
    for i from 0 <= i < state.entries.size by LANES:
        records = make_offsets(state.entries.columns + i, state.record_size)
        direction = load(state.entries.values + i, LANES) * estimates.variance[0]
        total = madd(direction * gather(precisions, records), direction, total)
        estimates += 1
    return reduce_sum(total)


cdef void correct_for_curvature(Filter* state, double y, double rate) noexcept nogil:
    """Cancel the step's second-order effect on the earlier rows' mean derivative.

    For a step δ and the data's Hessian H, that effect is skewness·δᵀHδ / 2: spreading
    the scores raises the mean of a convex inverse link. `rate` is the inverse of the
    intercept's precision.
    """
    cdef FilterStatistics* statistics = &state.statistics
    cdef const ScoreUpdate* update = state.updates
    cdef double derivative = update.derivative[0], variance = update.variance[0]
    cdef double increment = 0.5 * (derivative * variance) * (derivative * rate)
    if not increment > 0.0:
        return
    statistics.pending_correction += min(increment, MAX_PENALTY)
    if statistics.pending_correction < MIN_CURVATURE_CORRECTION:
        return
    # A row gets here with probability proportional to its increment, so it is an
    # unbiased sample of the rows since the last correction.
    state.initial_intercept[0] -= compute_skewness(
        &state.loss, update.score[0], y
    ) * min(
        MAX_CURVATURE_CORRECTION,
        statistics.pending_correction * (compute_data_variance(state) / variance),
    )
    statistics.pending_correction = 0.0


cdef void correct_intercept(
    Filter* state, double y, double log_prior_change
) noexcept nogil:
    """Adjust a single score's intercept for the solved step and the new prior."""
    cdef FilterStatistics* statistics = &state.statistics
    cdef const ScoreUpdate* update = state.updates
    cdef double rate = 1.0 / (
        statistics.total_curvature + get_base_prior(state, state.dim)
    )
    statistics.total_curvature += update.curvature
    if state.corrects_curvature:
        correct_for_curvature(state, y, rate)
    if not state.covariance:  # A full one moves the intercept along with the prior.
        state.initial_intercept[0] += log_prior_change * statistics.mean_sensitivity
        statistics.mean_sensitivity += min(
            1.0, SENSITIVITY_GAIN * update.curvature * rate
        ) * (update.prior_sensitivity - statistics.mean_sensitivity)
