# The derivative and curvature of a row's loss at the score that the step leads to.

# Newton's method stops at a step this short, where a linear ℓ' errs by under 1%.
cdef double SCORE_TOLERANCE = 0.125
cdef double INITIAL_TRUST_RADIUS = 2.0  # For the score; it doubles with each iteration.
cdef double MAX_DERIVATIVE = 1e150  # An exponential may overflow; products must not.
# The most by which one observation divides a variance, which costs 8 of its digits.
cdef double MAX_LEVERAGE = 1e8
# A classifier's loss is one-sided, so a row of high leverage h·V must not fix w at its
# boundary. Its curvature is divided by 1 + this·h·V.
cdef double LEVERAGE_DISCOUNT = 2.0
# A step of at least 1 / this many bandwidths gets the whole of the curvature floor.
cdef double CURVATURE_FLOOR_SLOPE = 32.0

cdef enum:
    MAX_NEWTON_ITERATIONS = 40


cdef vec solve_smooth_step(
    const Loss* loss, vec score, vec y, vec variance, vec* curvature
) noexcept nogil:
    """Return ℓ'(t) for t = score - variance·ℓ'(t), by safeguarded Newton iteration."""
    cdef vec zero = splat(0.0), limit = splat(MAX_DERIVATIVE)
    cdef vec tolerance = splat(SCORE_TOLERANCE), radius = splat(INITIAL_TRUST_RADIUS)
    cdef vec lower = splat(-INFINITY), upper = splat(INFINITY), t = score
    cdef vec derivative, step, trial, midpoint
    cdef int _
    for _ in range(MAX_NEWTON_ITERATIONS):
        derivative = compute_smoothed_derivative(loss, t, y, zero, zero, curvature)
        derivative = clip(derivative, -limit, limit)
        curvature[0] = vec_min(curvature[0], limit)
        step = (score - t - variance * derivative) / madd(
            variance, curvature[0], splat(1.0)
        )
        derivative = madd(curvature[0], step, derivative)
        if not any_less(tolerance, vec_abs(step)):
            return derivative
        lower = select_less(zero, step, t, lower)
        upper = select_less(step, zero, t, upper)
        trial = t + clip(step, -radius, radius)
        midpoint = clip(splat(0.5) * (lower + upper), t - radius, t + radius)
        trial = select_less(lower, trial, trial, midpoint)
        trial = select_less(trial, upper, trial, midpoint)
        # A converged lane stays fixed, so the result is independent of the others.
        t, radius = select_less(tolerance, vec_abs(step), trial, t), radius + radius
    return select_less(tolerance, vec_abs(step), (score - t) / variance, derivative)


cdef vec compute_secant_curvature(
    const Loss* loss, vec score, vec y, double bandwidth
) noexcept nogil:
    """Return a piecewise loss's mean curvature within `bandwidth` of the score."""
    cdef vec change = splat(0.0)
    cdef int side
    for side in range(-1, 2, 2):
        change += compute_derivative(
            loss[0], score + splat(side * bandwidth), y, splat(side)
        )
    return change / splat(2.0 * bandwidth)


cdef inline double get_bandwidth(const Filter* state) noexcept nogil:
    if state.loss.uses_margin:
        return 1.0
    return max(state.statistics.residual_scale, MIN_NORMAL) + 2.0 * state.loss.epsilon


cdef double compute_loss_scale(const Filter* state) noexcept nogil:
    """Return the factor that gives a regression loss a curvature of about 1."""
    cdef const Loss* loss = &state.loss
    cdef vec zero = splat(0.0)
    if state.target_kind != REAL_TARGETS:
        return 1.0
    if not has_linear_region(loss):
        return loss.conjugate_curvature
    return 1.0 / get_lane(
        compute_secant_curvature(loss, zero, zero, get_bandwidth(state)), 0
    )


cdef void apply_curvature_floor(
    const Filter* state, ScoreUpdate* update, double y
) noexcept nogil:
    """Keep the minimum of a row's quadratic model near that of its loss.

    Where a loss is about linear, that minimum is arbitrarily far away. If no other row
    has the same rare column, reweighting its prior would then diverge. The floor
    vanishes with the step's length, so it leaves frequent columns unbiased.
    """
    cdef double bandwidth = 1.0, optimum = 0.0, derivative = update.derivative[0]
    cdef double step = -update.variance[0] * derivative
    if state.target_kind == REAL_TARGETS:
        bandwidth, optimum = get_bandwidth(state), y
    cdef double slope = fabs(derivative) * min(
        1.0, CURVATURE_FLOOR_SLOPE * fabs(step) / bandwidth
    )
    if not slope > update.curvature * bandwidth:
        return
    if state.target_kind == COUNT_TARGETS or state.target_kind == POSITIVE_TARGETS:
        optimum = get_lane(log(splat(max(y, MIN_NORMAL))), 0)
    cdef double distance = fabs(update.argument[0] + step - optimum) + bandwidth
    update.curvature = max(update.curvature, slope / distance)


cdef void solve_implicit_step(
    const Filter* state, const Loss* loss, ScoreUpdate* update, double y, double weight
) noexcept nogil:
    """Write the derivatives and the curvature of weight·ℓ, at `update.argument`."""
    cdef double[EXPERT_COUNT] curvatures
    cdef double error
    cdef Py_ssize_t e, count
    cdef vec score, variance, derivative, curvature, target, zero = splat(0.0)
    for e from 0 <= e < EXPERT_COUNT by LANES:
        count, target = count_lanes(e, EXPERT_COUNT), splat(y)
        score = load(&update.argument[e], count)
        variance = splat(weight) * load(&update.variance[e], count)
        if not loss.is_piecewise:
            derivative = solve_smooth_step(loss, score, target, variance, &curvature)
        else:
            if not loss.uses_margin:  # A large target would absorb the bandwidth.
                score, target = score - target, zero
            variance = vec_max(variance, splat(MIN_NORMAL))
            derivative = compute_smoothed_derivative(
                loss, score, target, zero, variance, &curvature
            )
            if has_linear_region(loss):
                curvature = compute_secant_curvature(
                    loss, score - variance * derivative, target, get_bandwidth(state)
                )
            else:
                curvature = select_less(
                    zero, curvature, splat(1.0 / loss.conjugate_curvature), zero
                )
        store(&update.derivative[e], splat(weight) * derivative, count)
        store(&curvatures[e], splat(weight) * curvature, count)
    update.explicit_derivative = get_lane(
        compute_derivative(loss[0], splat(update.argument[0]), splat(y), splat(1.0)), 0
    )
    update.curvature = max(0.0, mix_experts(state, curvatures))
    if state.covariance:
        apply_curvature_floor(state, update, y)
    if loss.uses_margin and state.covariance:
        update.curvature /= (
            1.0 + LEVERAGE_DISCOUNT * update.curvature * update.variance[0]
        )
    elif loss.kind == LossKind.LOG_LOSS:
        # A long step can end where ℓ'' is far below its mean over the posterior.
        error = fabs(update.explicit_derivative)
        update.curvature = max(update.curvature, weight * error * (1.0 - error))
    if update.curvature * update.variance[0] > MAX_LEVERAGE:
        update.curvature = MAX_LEVERAGE / update.variance[0]


cdef void reduce_softmax(
    Filter* state, Py_ssize_t label, double* losses
) noexcept nogil:
    """Write the experts' losses, and each class's log-odds against the others."""
    cdef ScoreUpdate* updates = state.updates
    cdef Py_ssize_t c, e, count, k = state.n_scores
    cdef vec maximum, total, term, score, others
    for e from 0 <= e < EXPERT_COUNT by LANES:
        count, maximum = count_lanes(e, EXPERT_COUNT), splat(-INFINITY)
        for c in range(k):
            maximum = vec_max(maximum, load(&updates[c].score[e], count))
        # Sums before and after each class avoid the cancellation in total - term.
        total = splat(0.0)
        for c in range(k):
            term = exp(load(&updates[c].score[e], count) - maximum)
            store(&updates[c].derivative[e], term, count)
            store(&updates[c].argument[e], total, count)
            total += term
        score = load(&updates[label].score[e], count)
        store(losses + e, log(total) + (maximum - score), count)
        total = splat(0.0)
        for c in range(k - 1, -1, -1):
            others = total + load(&updates[c].argument[e], count)
            total += load(&updates[c].derivative[e], count)
            score = load(&updates[c].score[e], count)
            store(&updates[c].argument[e], score - maximum - log(others), count)
