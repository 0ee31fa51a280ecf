# `RiskOperation` and `LineSearchOperation` for a tile of rows: each row's dual variable
# u, and its terms of the objective, of the duality gap and of the line search.

# Softmax's projection weight for the label. Beside it, `get_pair_weight` keeps only the
# pairs that include the label.
cdef double LABEL_WEIGHT = 1e30
# Damping leaves 1e-12 of a refined u that should be 0, and double-double arithmetic
# 1e-32 of the correction's terms. These have a margin of 1e3 and 1e4.
cdef double DAMPING_NOISE = 1e-9
cdef double CORRECTION_NOISE = 1e-28
cdef double MIN_CURVATURE = 1e-300  # It avoids 0/0 where the loss is flat.


cdef inline vec flush_cancelled(vec u, vec scale, vec term_size) noexcept nogil:
    """Return 0 for a refined u that is only what cancellation has left.

    `scale` is |u| before the refinement, plus an exponential tail's Hessian weight.
    """
    cdef vec noise = madd(
        splat(DAMPING_NOISE), scale, splat(CORRECTION_NOISE) * term_size
    )
    return select_less(vec_abs(u), noise, splat(0.0), u)


cdef inline vec compute_sensitivity(
    const RiskPass* task,
    Py_ssize_t row,
    Py_ssize_t count,
    vec weight,
    vec hessian_weight,
    vec distance,
) noexcept nogil:
    """Return the terms of SENSITIVITY for `count` rows from `row` on."""
    cdef const double* row_norms = (<const RiskOperation*>task.operation).row_norms
    cdef vec zero = splat(0.0), ratio = hessian_weight / distance
    # The weighted norms sum to the number of columns, which bounds each of them.
    cdef vec norm = splat(task.data_view.matrix.dim + 1) / weight
    if row_norms:
        norm = load(row_norms + row, count)
    ratio *= ratio * norm
    return select_less(zero, weight * hessian_weight, ratio * ratio, zero)


cdef inline vec load_multipliers(
    const Smoothing* smoothing, Py_ssize_t row
) noexcept nogil:
    if smoothing.parameter:
        return load(smoothing.multipliers + row, LANES)
    return splat(0.0)


cdef inline vec compute_dual(
    const Loss* loss,
    vec z,
    vec y,
    vec multiplier,
    double smoothing,
    vec* second_derivative,
) noexcept nogil:
    second_derivative[0] = splat(0.0)
    if loss.is_piecewise and loss.conjugate_curvature + smoothing == 0.0:
        return compute_derivative(loss[0], z, y, splat(1.0))
    return compute_smoothed_derivative(
        loss, z, y, multiplier, splat(smoothing), second_derivative
    )


cdef inline vec get_domain_radius(const Loss* loss, vec y) noexcept nogil:
    """Return the distance from u = 0 to the boundary of the conjugate's domain."""
    cdef vec upper
    cdef vec lower = get_dual_domain(loss, y, &upper)
    return vec_min(-lower, upper)


cdef void sum_scalar_terms(
    const RiskPass* task,
    Py_ssize_t first,
    Py_ssize_t size,
    double* products,
    double* out,
) noexcept nogil:
    """Inline the loop for the common cases, so that unused branches compile away."""
    cdef const RiskOperation* risk = <const RiskOperation*>task.operation
    cdef Loss loss = risk.header.loss
    if risk.dual_source != DERIVATIVE or risk.duals:
        run_scalar_loop(task, first, size, products, out, loss, True)
    elif loss.is_piecewise:
        run_scalar_loop(task, first, size, products, out, loss, False)
    elif loss.kind == LossKind.LOG_LOSS:  # The loss and its derivative share one exp.
        loss.is_piecewise, loss.uses_margin = False, True
        run_scalar_loop(task, first, size, products, out, loss, False)
    else:
        run_scalar_loop(task, first, size, products, out, loss, False)


cdef inline void run_scalar_loop(
    const RiskPass* task,
    Py_ssize_t first,
    Py_ssize_t size,
    double* products,
    double* out,
    Loss loss,
    bint uses_dual_arrays,
) noexcept nogil:
    cdef RiskOperation risk = (<const RiskOperation*>task.operation)[0]
    cdef DatasetView data_view = task.data_view[0]
    cdef double smoothing = risk.smoothing.parameter if loss.is_piecewise else 0.0
    cdef Py_ssize_t i, row, count
    cdef vec z, y, weight, u, hessian_weight, value, multiplier, zero = splat(0.0)
    cdef vec[SCALAR_COUNT] sums
    if not uses_dual_arrays:
        risk.dual_source, risk.duals, risk.hessian_weights = DERIVATIVE, NULL, NULL
    for i in range(SCALAR_COUNT):
        sums[i] = zero
    for i from 0 <= i < size by LANES:
        row, count = first + i, count_lanes(i, size)
        y = clip_targets(
            &risk.header.target_range, load(data_view.targets + row, count)
        )
        weight = load_normalized_weights(&data_view, row, count)
        prefetch_later_rows(risk.scores, row)
        prefetch_later_rows(risk.scores_out, row)
        prefetch_later_rows(risk.smoothing.multipliers, row)
        prefetch_later_rows(risk.hessian_weights, row)
        prefetch_later_rows(risk.duals, row)
        z = load(risk.scores + row if risk.scores else products + i, LANES)
        if risk.scores_out:
            store(risk.scores_out + row, z, LANES)
        multiplier = (
            load(risk.smoothing.multipliers + row, LANES) if smoothing else zero
        )
        if risk.dual_source == STORED:
            u = load(risk.duals + row, LANES) * splat(risk.scaling.factor)
            u *= select_less(
                u, zero, splat(risk.scaling.negative), splat(risk.scaling.positive)
            )
            u = project_dual(&loss, u, y)
            if risk.projection_weights:
                value = vec_min(splat(risk.radius), get_domain_radius(&loss, y))
                value = vec_max(value, vec_abs(u))
                value = apply_weight(weight, value * value)
                store(risk.projection_weights + row, value, LANES)
        else:
            u = compute_dual(&loss, z, y, multiplier, smoothing, &hessian_weight)
        if risk.dual_source == CORRECTED:
            if risk.base_duals:
                u = load(risk.base_duals + row, LANES)
            hessian_weight = load(risk.hessian_weights + row, LANES)
            value = madd(hessian_weight, load(products + i, LANES), u)
            if risk.base_duals:
                u = vec_abs(u)
                if not loss.is_piecewise:
                    u += select_less(
                        zero, get_domain_radius(&loss, y), zero, hessian_weight
                    )
                value = flush_cancelled(value, u, hessian_weight * load(out + i, LANES))
            u = project_dual(&loss, value, y)
            value = compute_boundary_distance(&loss, u, y)
            sums[SENSITIVITY] += compute_sensitivity(
                task, row, count, weight, hessian_weight, value
            )
        if risk.duals and risk.dual_source != STORED:
            store(risk.duals + row, select_less(zero, weight, u, zero), LANES)
        store(out + i, apply_weight(weight, u), LANES)
        if not risk.needs_loss:
            continue
        value = compute_loss(loss, z, y)
        sums[LOSS] += apply_weight(weight, value)
        sums[DUAL_SQUARE] += apply_weight(weight, u * u)
        sums[DUAL_POSITIVE] += apply_weight(weight, positive_part(u))
        sums[TERM_SIZE] += apply_weight(weight, vec_abs(u * z))
        if risk.dual_source != DERIVATIVE or smoothing:
            value = compute_loss_gap(&loss, z, y, value, u)
            sums[LOSS_GAP] += apply_weight(weight, value)
            value = splat(0.5 * smoothing) * (u - multiplier) * (u - multiplier)
            sums[SMOOTHING_TERM] += apply_weight(weight, value)
        else:
            value = u * u / vec_max(hessian_weight, splat(MIN_CURVATURE))
            sums[CHI_SQUARE] += apply_weight(weight, value)
        if not (loss.is_piecewise or loss.uses_margin):
            # A deviance's terms cancel, except where its series applies: 1% of them.
            value = vec_min(get_domain_radius(&loss, y), splat(100.0) * vec_abs(u))
            sums[TERM_SIZE] += apply_weight(weight, madd(value, vec_abs(z), value))
    for i in range(SCALAR_COUNT):
        task.sums[i] += reduce_sum(sums[i])


cdef void sum_scalar_line_terms(
    const RiskPass* task,
    Py_ssize_t first,
    Py_ssize_t size,
    double* _products,
    double* _out,
) noexcept nogil:
    cdef LineSearchOperation search = (<const LineSearchOperation*>task.operation)[0]
    cdef DatasetView data_view = task.data_view[0]
    cdef Smoothing smoothing = search.smoothing
    cdef Py_ssize_t row, count
    cdef vec z, y, weight, u, second_derivative, step, zero = splat(0.0)
    cdef vec derivative = zero, curvature = zero
    for row from first <= row < first + size by LANES:
        count = count_lanes(row, first + size)
        y = load(data_view.targets + row, count)
        weight = load_normalized_weights(&data_view, row, count)
        z = load(search.scores + row, LANES)
        step = load(search.trial_scores + row, LANES)
        step -= zero if search.is_difference else z
        u = compute_dual(
            &search.header.loss,
            madd(splat(search.step_length), step, z),
            clip_targets(&search.header.target_range, y),
            load_multipliers(&smoothing, row),
            smoothing.parameter,
            &second_derivative,
        )
        derivative += apply_weight(weight, u * step)
        curvature += apply_weight(weight, second_derivative * step * step)
    task.sums[DIRECTIONAL_DERIVATIVE] += reduce_sum(derivative)
    task.sums[DIRECTIONAL_CURVATURE] += reduce_sum(curvature)
