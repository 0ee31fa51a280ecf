# The operations of row_terms.pxi for softmax, where a row's u has k entries that sum to
# 0: the class probabilities, less 1 at the label.


cdef inline void balance_softmax_duals(
    double* u, Py_ssize_t k, Py_ssize_t label
) noexcept nogil:
    cdef Py_ssize_t c
    cdef double others = 0.0
    for c in range(k):
        others += u[c] if c != label else 0.0
    u[label] = -others


cdef inline void correct_softmax_duals(
    double* u, const double* weights, const double* step, Py_ssize_t k, Py_ssize_t label
) noexcept nogil:
    """Add the row's Hessian times its scores' step, within the probability simplex."""
    cdef Py_ssize_t c
    cdef double mean = 0.0, total = 0.0, others = 0.0
    for c in range(k):
        mean += weights[c] * (step[c] - step[label])
        total += weights[c]
    if total == 0.0:
        return
    for c in range(k):
        if c != label:
            u[c] = max(0.0, u[c] + weights[c] * (step[c] - step[label] - mean / total))
            others += u[c]
    for c in range(k):
        u[c] = (-others if c == label else u[c]) / max(1.0, others)


cdef inline double compute_softmax_conjugate(
    const double* z, const double* u, Py_ssize_t k, Py_ssize_t label, double* scratch
) noexcept nogil:
    """Return ℓ*(u) - u·z."""
    cdef Py_ssize_t c, count
    cdef vec q, sums = splat(0.0)
    for c in range(k):
        scratch[c] = max(0.0, u[c] + (c == label))
    for c from 0 <= c < k by LANES:
        count = count_lanes(c, k)
        q = load(scratch + c, count)
        sums += q * (log(q) - (load(z + c, count) - splat(z[label])))
    return reduce_sum(sums)


cdef void write_corrected_softmax_duals(
    const RiskPass* task,
    Py_ssize_t row,
    const double* step,
    const double* term_sizes,
    double* u,
) noexcept nogil:
    cdef const RiskOperation* risk = <const RiskOperation*>task.operation
    cdef Py_ssize_t c, k = task.data_view.n_scores
    cdef Py_ssize_t label = get_label(task.data_view.targets[row], k)
    cdef const double* weights = risk.hessian_weights + row * k
    cdef double largest_ratio = 0.0  # of a Hessian weight to its probability
    cdef vec scale, result
    if risk.base_duals:
        memcpy(u, risk.base_duals + row * k, k * sizeof(double))
    correct_softmax_duals(u, weights, step, k, label)
    if risk.base_duals:
        for c in range(k):
            scale = splat(risk.base_duals[row * k + c] + weights[c])
            result = flush_cancelled(
                splat(u[c]), scale, splat(weights[c] * term_sizes[c])
            )
            u[c] = get_lane(result, 0)
        balance_softmax_duals(u, k, label)
    for c in range(k):
        if weights[c]:
            largest_ratio = max(largest_ratio, weights[c] / abs(u[c] + (c == label)))
    # The distance is 1/2, since a weight multiplies a difference of two scores.
    scale = splat(get_normalized_weight(task.data_view, row))
    result = compute_sensitivity(task, row, 1, scale, splat(largest_ratio), splat(0.5))
    task.sums[SENSITIVITY] += get_lane(result, 0)


cdef void sum_softmax_terms(
    const RiskPass* task,
    Py_ssize_t first,
    Py_ssize_t size,
    double* products,
    double* out,
) noexcept nogil:
    cdef const RiskOperation* risk = <const RiskOperation*>task.operation
    cdef const DualScaling* scaling = &risk.scaling
    cdef Py_ssize_t i, c, start, label, k = task.data_view.n_scores
    cdef double* u = task.scratch + 2 * get_tile_buffer_size(k)
    cdef double* scratch = u + pad_size(k)
    cdef const double* z
    cdef double y, weight, value, label_term
    for i in range(size):
        start, y = (first + i) * k, task.data_view.targets[first + i]
        weight = get_normalized_weight(task.data_view, first + i)
        label = get_label(y, k)
        if weight == 0.0:
            memset(out + i * k, 0, k * sizeof(double))
            continue
        z = risk.scores + start if risk.scores else <const double*>products + i * k
        if risk.dual_source == STORED:
            for c in range(k):
                u[c] = risk.duals[start + c] * scaling.positive
                if scaling.class_correction:
                    label_term = (c == label) * (scaling.positive - 1.0)
                    u[c] += scaling.class_correction[c] + label_term
                u[c] *= scaling.factor
        else:
            compute_row_derivatives(risk.header.loss, z, k, y, 1.0, u)
        if risk.dual_source == CORRECTED:
            write_corrected_softmax_duals(
                task, first + i, products + i * k, out + i * k, u
            )
        if risk.projection_weights:
            for c in range(k):
                risk.projection_weights[start + c] = weight * u[c] * u[c]
            risk.projection_weights[start + label] = LABEL_WEIGHT
        if risk.duals and risk.dual_source != STORED:
            memcpy(risk.duals + start, u, k * sizeof(double))
        for c in range(k):
            out[i * k + c] = weight * u[c]
        if risk.scores_out:
            memcpy(risk.scores_out + start, z, k * sizeof(double))
        if risk.needs_loss:
            value = compute_softmax_loss(z, k, label, scratch)
            task.sums[LOSS] += weight * value
            task.sums[DUAL_SQUARE] += weight * u[label] * u[label]
            for c in range(k):
                task.sums[TERM_SIZE] += weight * abs(u[c] * z[c])
            if risk.dual_source != DERIVATIVE:
                value += compute_softmax_conjugate(z, u, k, label, scratch)
                task.sums[LOSS_GAP] += weight * value


# The frequent operations below put one row in each lane, which suits any k.


cdef inline lane_offsets make_row_offsets(Py_ssize_t k) noexcept nogil:
    cdef int64_t[MAX_LANES] lanes
    cdef Py_ssize_t r
    for r in range(LANES):
        lanes[r] = r
    return make_offsets(lanes, k)


cdef inline vec select_label(vec labels, Py_ssize_t c, vec yes, vec no) noexcept nogil:
    return select_less(vec_abs(labels - splat(c)), splat(0.5), yes, no)


cdef vec convert_to_softmax_duals(
    double* scores, Py_ssize_t k, const double* targets, Py_ssize_t count, vec* loss
) noexcept nogil:
    """Overwrite k vectors of scores with their u. Return u at the labels."""
    cdef vec labels = load(targets, count), max_score = load(scores, LANES)
    cdef vec z, term, zero = splat(0.0)
    cdef vec others = zero, label_term = zero, label_score = zero
    cdef Py_ssize_t c
    for c in range(1, k):
        max_score = vec_max(max_score, load(scores + c * LANES, LANES))
    for c in range(k):
        z = load(scores + c * LANES, LANES) - max_score
        term = exp(z)
        store(scores + c * LANES, term, LANES)
        others += select_label(labels, c, zero, term)
        label_term = select_label(labels, c, term, label_term)
        label_score = select_label(labels, c, z, label_score)
    if loss:  # log1p keeps a tiny loss accurate when the label has the largest score.
        loss[0] = log1p(others + (label_term - splat(1.0))) - label_score
    cdef vec scale = splat(1.0) / (others + label_term)
    for c in range(k):
        term = select_label(labels, c, -others, load(scores + c * LANES, LANES))
        store(scores + c * LANES, term * scale, LANES)
    return -others * scale


cdef void sum_softmax_derivative_terms(
    const RiskPass* task,
    Py_ssize_t first,
    Py_ssize_t size,
    double* products,
    double* out,
) noexcept nogil:
    cdef const RiskOperation* risk = <const RiskOperation*>task.operation
    cdef Py_ssize_t i, c, r, count, k = task.data_view.n_scores
    cdef double* u = task.scratch + 2 * get_tile_buffer_size(k)
    cdef const double* z = products
    cdef lane_offsets offsets = make_row_offsets(k)
    cdef vec weight, loss, label_dual, term, term_size
    cdef vec losses = splat(0.0), squares = splat(0.0), term_sizes = splat(0.0)
    if risk.scores:
        z = risk.scores + first * k
    if risk.scores_out:
        memcpy(risk.scores_out + first * k, z, size * k * sizeof(double))
    for i from 0 <= i < size by LANES:
        count = count_lanes(i, size)
        weight = load_normalized_weights(task.data_view, first + i, count)
        for c in range(k):
            store(u + c * LANES, gather(z + i * k + c, offsets), LANES)
        label_dual = convert_to_softmax_duals(
            u, k, task.data_view.targets + first + i, count, &loss
        )
        losses += apply_weight(weight, loss)
        squares += apply_weight(weight, label_dual * label_dual)
        for c in range(k):
            term = load(u + c * LANES, LANES)
            term_size = vec_abs(term * gather(z + i * k + c, offsets))
            term_sizes += apply_weight(weight, term_size)
            term = apply_weight(weight, term)
            for r in range(LANES):
                out[(i + r) * k + c] = get_lane(term, r)
        for r in range(count if risk.duals else 0):
            for c in range(k if get_lane(weight, r) else 0):
                risk.duals[(first + i + r) * k + c] = u[c * LANES + r]
    if risk.needs_loss:
        task.sums[LOSS] += reduce_sum(losses)
        task.sums[DUAL_SQUARE] += reduce_sum(squares)
        task.sums[TERM_SIZE] += reduce_sum(term_sizes)


cdef inline TileTerms select_softmax_terms(const RiskOperation* risk) noexcept nogil:
    if risk.dual_source == DERIVATIVE and not risk.projection_weights:
        return sum_softmax_derivative_terms
    return sum_softmax_terms


cdef void sum_softmax_line_terms(
    const RiskPass* task,
    Py_ssize_t first,
    Py_ssize_t size,
    double* _products,
    double* _out,
) noexcept nogil:
    cdef const LineSearchOperation* search = <const LineSearchOperation*>task.operation
    cdef Py_ssize_t row, c, count, k = task.data_view.n_scores
    cdef double* u = task.scratch + 2 * get_tile_buffer_size(k)
    cdef double* steps = u + k * LANES
    cdef lane_offsets offsets = make_row_offsets(k)
    cdef vec z, step, term, labels, label_step, weight, mean, square, zero = splat(0.0)
    cdef vec derivative = zero, curvature = zero
    for row from first <= row < first + size by LANES:
        count = count_lanes(row, first + size)
        labels = load(task.data_view.targets + row, count)
        mean = square = label_step = zero
        for c in range(k):
            z = gather(search.scores + row * k + c, offsets)
            step = gather(search.trial_scores + row * k + c, offsets)
            step -= zero if search.is_difference else z
            label_step = select_label(labels, c, step, label_step)
            store(steps + c * LANES, step, LANES)
            store(u + c * LANES, madd(splat(search.step_length), step, z), LANES)
        convert_to_softmax_duals(u, k, task.data_view.targets + row, count, NULL)
        for c in range(k):
            step = load(steps + c * LANES, LANES) - label_step
            term = load(u + c * LANES, LANES) * step
            mean, square = mean + term, madd(term, step, square)
        weight = load_normalized_weights(task.data_view, row, count)
        derivative += apply_weight(weight, mean)
        curvature += apply_weight(weight, square - mean * mean)
    task.sums[DIRECTIONAL_DERIVATIVE] += reduce_sum(derivative)
    task.sums[DIRECTIONAL_CURVATURE] += reduce_sum(curvature)
