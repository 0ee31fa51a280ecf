# Assumed-density filtering (a Laplace-approximated Kalman filter), with dynamic model
# averaging over several gains.
#
# For a row x, let P be the covariance, z = x·w and V = xᵀPx. Each expert has a gain m,
# solves t = z - m·V·ℓ'(t), and steps. With h the experts' mean ℓ''(t),
#
#     w ← w - m·ℓ'(t)·Px,    P ← P - h·Px·xᵀP / (1 + h·V).
#
# The expert with m = 1 is the posterior mode for stationary data. The model is the mean
# of the experts, weighted by their recent likelihood. When a CUSUM test finds that mean
# better than the first expert, all experts restart from it with a larger covariance.
#
# Raftery, Kárný and Ettler, "Online prediction under model uncertainty via dynamic
# model averaging: application to a cold rolling mill", Technometrics 52(1), 2010.

# The weight that returns to the initial expert weights per row, and so about the
# cost in nats per row of being ready for a change.
cdef double SWITCHING_RATE = 2e-4
# In nats, so that a few rows of high leverage cannot signal a change.
cdef double MAX_ROW_EVIDENCE = 1.5
# The experts of a regression are compared as if its noise were Student's t with these
# degrees of freedom. With 4, heavy-tailed columns still cause false restarts.
cdef double NOISE_DEGREES = 2.0
cdef double DEVIATION_PER_MEAN_RESIDUAL = 1.25  # √(π/2), as for Gaussian noise.
cdef double CUSUM_THRESHOLD = 5e4  # A likelihood ratio of about 11 nats.
cdef double MIN_RESTART_FACTOR = 2.0  # On the covariance.
# A restart visits every touched column, so at most this many per row on average.
cdef double RESTART_COLUMNS_PER_ROW = 1024.0
cdef double PRIOR_LEARNING_RATE = 0.6  # AdaGrad's, for ln(prior_precision).
# In nats. The offset keeps the many small gradients between rare events from moving the
# prior, and the bound keeps one row from freezing it.
cdef double HYPERGRADIENT_OFFSET = 1.0
cdef double MAX_HYPERGRADIENT = 10.0
cdef double MAX_PRIOR_PRECISION = 1e6
cdef int MAX_PRIOR_ITERATIONS = 3
# The scales are exponential moving averages over this many rows. The derivative's must
# span rare events; the residual's must follow a converging fit.
cdef double DERIVATIVE_WINDOW = 1024.0
cdef double RESIDUAL_WINDOW = 64.0
# For rarer counts it extends to this many events. The dispersion would otherwise decay
# between two of them, and the gap would signal a change.
cdef double WINDOW_EVENT_COUNT = 16.0
cdef double MAX_DERIVATIVE_WINDOW = 16384.0
# A term counts as at most this many times its average, about √window.
cdef double MAX_DERIVATIVE_RATIO = 32.0
cdef double MAX_RESIDUAL_RATIO = 8.0
cdef double MAX_ROW_WEIGHT = 4294967296.0  # The state is then renormalized.


cdef void score_entries(Filter* state) noexcept nogil:
    cdef Entries* entries = &state.entries
    cdef Py_ssize_t c, i, e
    cdef double initial_score
    for c in range(state.n_scores):
        if state.covariance:
            score_full(state, c)
        elif state.expert_count == 2:  # Constant counts keep the sums in registers.
            score_diagonal(state, c, 2)
        elif state.expert_count == EXPERT_COUNT:
            score_diagonal(state, c, EXPERT_COUNT)
        else:
            score_diagonal(state, c, 1)
        initial_score = state.initial_intercept[c]
        if state.initial_coefficients:
            initial_score = 0.0
            for i in range(entries.size):
                initial_score += entries.values[i] * get_initial_coefficient(
                    state, entries.columns[i], c
                )
        for e in range(EXPERT_COUNT):
            state.updates[c].score[e] += initial_score


cdef bint predict_entries(Filter* state, double* scores) noexcept nogil:
    """Write the model's scores, and return whether a unit may have to change."""
    cdef bint is_out_of_range = normalize_entries(state)
    cdef Py_ssize_t c
    score_entries(state)
    for c in range(state.n_scores):
        scores[c] = mix_experts(state, state.updates[c].score)
    return is_out_of_range


cdef inline Py_ssize_t get_touched_column(
    const Filter* state, Py_ssize_t index
) noexcept nogil:
    """Enumerate the permanent columns, and then the other touched ones."""
    if index < state.entries.permanent_count:
        return state.entries.permanent_columns[index]
    return state.touched_columns[index - state.entries.permanent_count]


cdef inline Py_ssize_t count_touched_columns(const Filter* state) noexcept nogil:
    return state.entries.permanent_count + state.touched_count


cdef void renormalize_weights(Filter* state) noexcept nogil:
    """Divide all precisions by `row_weight`, which leaves the model unchanged."""
    cdef FilterStatistics* statistics = &state.statistics
    cdef double weight = statistics.row_weight
    cdef Py_ssize_t index, j, c, i
    for index in range(count_touched_columns(state)):
        j = get_touched_column(state, index)
        for c in range(state.n_scores):
            for i in range(1 if state.covariance else BLOCK_SIZE):
                get_block(state, j, c)[i] /= weight
            if state.covariance:
                state.applied_l2[c * state.width + j] /= weight
                for i in range(state.dim + 1):
                    get_covariance_row(state, j, c)[i] *= weight
    statistics.row_weight = 1.0
    statistics.penalty_weight /= weight
    statistics.inherited_weight /= weight
    statistics.inherited_precision /= weight
    statistics.synchronized_prior /= weight
    statistics.total_curvature /= weight


cdef void restart_experts(Filter* state) noexcept nogil:
    """Move every expert to the mixture, and give the first about the mixture's gain."""
    cdef FilterStatistics* statistics = &state.statistics
    cdef double factor = max(
        MIN_RESTART_FACTOR, 1.0 / mix_experts(state, state.inverse_gains)
    )
    cdef double max_precision = MIN_NORMAL, mixture
    cdef double* block
    cdef Py_ssize_t index, j, c, e
    for index in range(count_touched_columns(state)):
        for c in range(state.n_scores):
            block = get_block(state, get_touched_column(state, index), c)
            max_precision = max(max_precision, block[PRECISION])
    for index in range(count_touched_columns(state)):
        j = get_touched_column(state, index)
        for c in range(state.n_scores):
            if state.covariance:
                block = get_block(state, j, c)
                mixture = mix_experts(state, block + EXPERTS)
                for e in range(EXPERT_COUNT):
                    block[EXPERTS + e] = mixture
            else:  # Additive noise spares rare columns when only frequent ones drift.
                restart_diagonal_column(
                    state, j, c, (factor - 1.0) / max_precision, 1.0 / factor
                )
    if state.covariance:
        statistics.row_weight *= factor
    else:
        statistics.penalty_weight /= factor
        statistics.inherited_weight /= factor
        statistics.inherited_precision /= factor
        statistics.total_curvature /= factor
    statistics.cusum, statistics.change_step = 0.0, statistics.steps
    state.expert_weights = state.initial_expert_weights


cdef inline double compute_student_weight(
    const Filter* state, double loss
) noexcept nogil:
    """Return the weight that Student's t gives a row with this loss.

    Under a Gaussian likelihood, a few large residuals would signal a change. The scale
    rises quickly with the residuals, so a run of large ones counts in full.
    """
    cdef double scale = max(
        state.statistics.derivative_scale,
        DEVIATION_PER_MEAN_RESIDUAL * state.statistics.residual_scale,
        MIN_NORMAL,
    )
    return (NOISE_DEGREES + 1.0) / (NOISE_DEGREES + 2.0 * (loss / scale) / scale)


cdef void update_expert_weights(
    Filter* state, const double* losses, double weight
) noexcept nogil:
    """Apply Bayes' rule with fixed share, and restart after a change."""
    cdef FilterStatistics* statistics = &state.statistics
    cdef double[EXPERT_COUNT] ratios
    cdef double total = 0.0
    cdef vec evidence
    cdef Py_ssize_t e, count
    if state.target_kind == REAL_TARGETS:
        weight *= compute_student_weight(state, weight * losses[0])
    for e from 0 <= e < EXPERT_COUNT by LANES:
        count = count_lanes(e, EXPERT_COUNT)
        evidence = splat(losses[0]) - load(losses + e, count)
        evidence *= splat(weight * state.inverse_deviation)
        evidence *= splat(state.inverse_deviation)
        store(&ratios[e], exp(vec_min(splat(MAX_ROW_EVIDENCE), evidence)), count)
    for e in range(state.expert_count):
        total += state.expert_weights[e] * ratios[e]
    if not 0.0 < total < INFINITY:
        return
    cdef double factor = (1.0 - SWITCHING_RATE) / total
    for e in range(state.expert_count):
        state.expert_weights[e] *= ratios[e] * factor
        state.expert_weights[e] += SWITCHING_RATE * state.initial_expert_weights[e]
    # `cusum` is the likelihood ratio less 1, which spares a logarithm.
    statistics.cusum = clamp((1.0 + statistics.cusum) * total - 1.0, 0.0, MAX_PENALTY)
    if (
        statistics.cusum > CUSUM_THRESHOLD
        and (statistics.steps - statistics.change_step) * RESTART_COLUMNS_PER_ROW
        >= state.touched_count
    ):
        restart_experts(state)


cdef inline double get_averaging_rate(
    const Filter* state, double window
) noexcept nogil:
    # At first, step t has a weight of about t³, which discounts the initial errors.
    return max(4.0 / (state.statistics.steps + 8.0), 1.0 / window)


cdef inline double update_scale(
    double scale, double term, double rate, double max_ratio
) noexcept nogil:
    if not scale > MIN_NORMAL:
        return term
    return scale + rate * (min(term, max_ratio * scale) - scale)


cdef inline double compute_event_window(const Filter* state) noexcept nogil:
    """Return the window that the test for a change needs for rare counts, or else 0."""
    cdef const FilterStatistics* statistics = &state.statistics
    if state.target_kind != COUNT_TARGETS or state.expert_count == 1:
        return 0.0
    # For rare counts, its square is about the number of rows per event.
    cdef double variation = statistics.derivative_scale / max(
        statistics.curvature_scale, MIN_NORMAL
    )
    cdef double window = WINDOW_EVENT_COUNT * variation * variation
    if not window > DERIVATIVE_WINDOW:
        return 0.0
    return min(window, statistics.steps, MAX_DERIVATIVE_WINDOW)


cdef void update_dispersion(Filter* state, double score, double y) noexcept nogil:
    """Update the scales of the residual, the derivative and the curvature."""
    cdef FilterStatistics* statistics = &state.statistics
    cdef double rate = get_averaging_rate(state, DERIVATIVE_WINDOW)
    cdef double scale = statistics.derivative_scale, derivative, curvature, ratio
    cdef double window, max_ratio = MAX_DERIVATIVE_RATIO
    cdef vec second, zero = splat(0.0)
    if state.target_kind == REAL_TARGETS:
        derivative = fabs(score - y)
        if not derivative:
            return
        statistics.residual_scale = update_scale(
            statistics.residual_scale,
            derivative,
            get_averaging_rate(state, RESIDUAL_WINDOW),
            MAX_RESIDUAL_RATIO,
        )
        if has_linear_region(&state.loss):
            derivative = min(derivative, statistics.residual_scale)
    else:
        derivative = fabs(get_lane(compute_smoothed_derivative(
            &state.loss, splat(score), splat(y), zero, zero, &second
        ), 0))
        # With |ℓ'| as a floor, an underestimated rate cannot inflate the dispersion.
        curvature = min(max(get_lane(second, 0), derivative), MAX_DERIVATIVE)
        statistics.curvature_scale = update_scale(
            statistics.curvature_scale, curvature, rate, MAX_DERIVATIVE_RATIO
        )
        if not scale > MIN_NORMAL:
            derivative = curvature
        window = compute_event_window(state)
        if window * rate > 1.0:
            rate, max_ratio = 1.0 / window, max(max_ratio, sqrt(window))
    if scale > MIN_NORMAL:
        ratio = min(derivative / scale, max_ratio)
        derivative = scale * sqrt(1.0 + rate * (ratio * ratio - 1.0))
    statistics.derivative_scale = derivative


cdef double update_prior_precision(Filter* state, double weight) noexcept nogil:
    """Take an AdaGrad step on ln(prior_precision), for the progressive loss.

    Returns the change of that logarithm.
    """
    cdef FilterStatistics* statistics = &state.statistics
    cdef double gradient = 0.0, step, previous = statistics.prior_precision
    cdef Py_ssize_t c
    for c in range(state.n_scores):
        gradient -= (state.updates[c].explicit_derivative * state.inverse_deviation) * (
            state.updates[c].prior_sensitivity * state.inverse_deviation
        )
    gradient *= weight
    if not 0.0 < fabs(gradient) < MAX_DERIVATIVE:
        return 0.0
    gradient = clamp(gradient, -MAX_HYPERGRADIENT, MAX_HYPERGRADIENT)
    statistics.hypergradient_norm = sqrt(
        statistics.hypergradient_norm * statistics.hypergradient_norm
        + gradient * gradient
    )
    step = 0.5 * PRIOR_LEARNING_RATE * gradient / (
        statistics.hypergradient_norm + HYPERGRADIENT_OFFSET
    )
    statistics.prior_precision = clamp(
        previous * (1.0 - step) / (1.0 + step),  # ≈ exp(-2·step)
        MIN_PRIOR_PRECISION,
        MAX_PRIOR_PRECISION,
    )
    return 0.0 if statistics.prior_precision == previous else -2.0 * step


cdef void initialize_covariance(Filter* state) noexcept nogil:
    """Build a diagonal covariance from the precisions in the records."""
    cdef Py_ssize_t j, c
    update_prior(state)
    state.statistics.synchronized_prior = state.base_prior
    state.statistics.total_curvature = get_block(state, state.dim, 0)[PRECISION]
    if state.covariance:
        for c in range(state.n_scores):
            for j in range(state.dim + 1):
                reset_covariance(state, j, c, get_block(state, j, c)[PRECISION])


cdef void await_first_event(Filter* state, double y, double weight) noexcept nogil:
    """Fit only the intercept until a count is positive, or a second label occurs.

    Earlier rows reveal neither the unit of y nor a contrast, and the coefficients
    would absorb the drift of the intercept.
    """
    cdef FilterStatistics* statistics = &state.statistics
    cdef Py_ssize_t j
    cdef double sign = 1.0
    if state.target_kind == BINARY_TARGETS:
        sign = -1.0 if state.initial_intercept[0] > 0.0 else 1.0
        y = (y > 0.0) == (sign > 0.0)
    y *= weight
    statistics.steps += 1.0
    # Half an event is the posterior mean under Jeffreys' prior.
    state.initial_intercept[0] = sign * get_lane(
        log(splat((y if y else 0.5) / statistics.steps)), 0
    )
    if not y:
        return
    statistics.awaits_first_event = 0.0
    statistics.curvature_scale = min(y, MAX_DERIVATIVE) / statistics.steps
    statistics.derivative_scale = min(y, MAX_DERIVATIVE) / sqrt(statistics.steps)
    for j in range(state.dim if state.covariance else 0):
        get_block(state, j, 0)[PRECISION] = 0.0
    get_block(state, state.dim, 0)[PRECISION] = min(y, MAX_DERIVATIVE)
    initialize_covariance(state)


cdef bint solve_row(
    Filter* state, double y, double weight, double* losses
) noexcept nogil:
    """Complete `updates` and write the experts' losses; return False on overflow."""
    cdef ScoreUpdate* update = state.updates
    cdef Py_ssize_t c, e, count, label = get_label(y, state.n_scores)
    cdef Loss binary_loss
    cdef double total = 0.0
    if state.n_scores == 1:
        update.argument = update.score
        for e from 0 <= e < EXPERT_COUNT by LANES:
            count = count_lanes(e, EXPERT_COUNT)
            store(
                losses + e,
                compute_loss(state.loss, load(&update.score[e], count), splat(y)),
                count,
            )
        solve_implicit_step(state, &state.loss, update, y, weight)
        if state.target_kind == REAL_TARGETS:
            total = losses[0]
    else:
        reduce_softmax(state, label, losses)
        binary_loss = make_loss(LossKind.LOG_LOSS, 0.0)
        for c in range(state.n_scores):
            for e in range(EXPERT_COUNT):  # The other classes move as well.
                update[c].variance[e] *= 2.0
            solve_implicit_step(state, &binary_loss, &update[c], c == label, weight)
            update[c].variance[0] *= 0.5
    for c in range(state.n_scores):
        for e in range(state.expert_count):
            total += update[c].score[e] + update[c].derivative[e] * (
                MAX_ROW_WEIGHT + update[c].variance[e]
            )
    return is_finite(total)


cdef StepStatus learn_entries(Filter* state, double y, double weight) noexcept nogil:
    """Learn from entries that are normalized and scored."""
    cdef FilterStatistics* statistics = &state.statistics
    cdef double[EXPERT_COUNT] losses
    cdef double score = mix_experts(state, state.updates[0].score)
    cdef bint has_dispersion = state.target_kind < BINARY_TARGETS
    cdef Py_ssize_t c, j, _
    if has_dispersion and not statistics.derivative_scale and is_finite(score - y):
        update_dispersion(state, score, y)
        update_prior(state)
        score_entries(state)
    for c in range(state.n_scores if state.covariance else 0):
        if state.updates[c].variance[0] < 0.0:  # Rounding has made P indefinite.
            for j in range(state.dim + 1):
                reset_covariance(state, j, c, 0.0)
            score_entries(state)
    weight *= compute_loss_scale(state)
    if not solve_row(state, y, weight * statistics.row_weight, losses):
        return DIVERGED
    for _ in range(MAX_PRIOR_ITERATIONS if has_dispersion else 0):
        if state.covariance or not widen_priors(state):
            break
        solve_implicit_step(
            state, &state.loss, state.updates, y, weight * statistics.row_weight
        )
    cdef double log_prior_change = update_prior_precision(state, weight)
    if state.fit_intercept and state.n_scores == 1:
        correct_intercept(state, y, log_prior_change)
    for c in range(state.n_scores):
        if state.covariance:
            update_full(state, c)
        else:
            update_diagonal(state, c)
    count_values(state)
    statistics.steps += 1.0
    statistics.penalty_weight += weight * statistics.row_weight
    if has_dispersion:
        update_dispersion(state, score, y)
    if state.expert_count > 1:
        update_expert_weights(state, losses, weight)
    statistics.row_weight *= state.weight_growth
    if state.weighs_by_step:
        statistics.row_weight *= 1.0 + 1.0 / statistics.steps
    if statistics.row_weight > MAX_ROW_WEIGHT:
        renormalize_weights(state)
    update_prior(state)
    if state.covariance:
        synchronize_priors(state)
    return RUNNING


cdef StepStatus take_unprojected_step(
    Filter* state, double y, double weight, double* scores, bint* is_learned
) noexcept nogil:
    cdef bint is_out_of_range = predict_entries(state, scores)
    is_learned[0] = True
    if state.statistics.awaits_first_event:
        await_first_event(state, y, weight)
        return RUNNING
    if is_out_of_range:
        is_learned[0] = apply_gate(state)
        if not is_learned[0]:
            return RUNNING
        if update_units(state):
            normalize_entries(state)
            score_entries(state)
    return learn_entries(state, y, weight)


cdef StepStatus take_filter_step(
    Filter* state, double y, double weight, double* scores, bint* is_learned
) noexcept nogil:
    """Write the scores of the gathered row, and learn it if it is inside the gate."""
    if not state.projection:
        return take_unprojected_step(state, y, weight, scores, is_learned)
    # A projection can fail, and it costs as much as a copy of the state.
    cdef Filter previous = state[0]
    cdef size_t byte_count = state.mutable_size * sizeof(double)
    cdef Py_ssize_t e
    memcpy(state.backup, state.records, byte_count)
    cdef StepStatus status = take_unprojected_step(state, y, weight, scores, is_learned)
    for e in range(state.expert_count):
        if status == RUNNING:
            status = project_expert(state, e)
    if status != RUNNING:
        state[0] = previous
        memcpy(state.records, state.backup, byte_count)
    return status
