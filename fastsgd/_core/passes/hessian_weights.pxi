# Each row's weight in the Hessian, and an importance sample of the rows: row i is kept
# with a probability proportional to pᵢ·ℓ''ᵢ·‖xᵢ‖², and its weight is divided by that.

# No probability is below this fraction of the mean, which bounds a row's weight.
# `DenseHessian.get_sampling_factor` relies on the value.
cdef double MIN_RELATIVE_PROBABILITY = 0.25
# A score this near a quadratic piece, relative to its size, counts as inside it. A row
# with a huge entry lies on the piece's edge, where rounding would decide.
cdef double EDGE_TOLERANCE = 1e-12


cdef struct RowNormScan:
    const RowNormOperation* operation
    const Block* block


cdef void write_row_norms(RowNormScan* task, Row* _row_type) noexcept nogil:
    """Write each row's squared norm in units of its columns' root mean squares."""
    cdef const double* shift = task.operation.header.shift
    cdef const double* scales = task.operation.inverse_mean_squares
    cdef Row row
    cdef Py_ssize_t i, j
    cdef vec x, sums
    cdef double sum, value
    for i in range(task.block.start, task.block.stop):
        get_row(&task.block.data_view.matrix, i, &row)
        sum, sums = 1.0, splat(0.0)
        if Row in Dense:
            for j from 0 <= j < row.size by LANES:
                prefetch_ahead(&row, j)
                x = load_shifted_chunk(&row, j, count_lanes(j, row.size), shift)
                sums = madd(x * x, load(scales + j, LANES), sums)
        else:
            for j in range(row.size):
                value = get_entry(&row, j, shift)
                sum += value * value * scales[row.indices[j]]
        task.operation.row_norms[i] = sum + reduce_sum(sums)


cdef void write_hessian_weights(
    const HessianOperation* hessian, const Block* block, double* sums
) noexcept nogil:
    cdef const DatasetView* data_view = block.data_view
    cdef Loss loss = hessian.header.loss
    cdef Py_ssize_t i, c, count, k = data_view.n_scores
    cdef vec z, y, multiplier, weight, curvature, zero = splat(0.0)
    cdef vec smoothing = splat(hessian.smoothing.parameter)
    cdef vec curved_count = zero, mean = zero, importance = zero
    cdef double max_score, scale, row_weight, trace
    if k > 1:
        for i in range(block.start, block.stop):
            scale = 1.0 / compute_softmax_terms(
                hessian.scores + i * k, k, -1, block.scratch, &max_score
            )
            row_weight = get_normalized_weight(data_view, i)
            scale *= row_weight > 0.0
            for c in range(k):
                block.scratch[c] *= scale
            trace = compute_hessian_trace(block.scratch, k)
            if hessian.uses_traces:
                hessian.weights[i] = trace
            else:
                memcpy(hessian.weights + i * k, block.scratch, k * sizeof(double))
            trace *= row_weight
            sums[CURVED_ROWS] += trace > 0.0
            sums[MEAN_WEIGHT] += trace
            if trace and hessian.row_norms:
                sums[IMPORTANCE] += trace * hessian.row_norms[i]
        return
    for i from block.start <= i < block.stop by LANES:
        count = count_lanes(i, block.stop)
        weight, curvature = load_normalized_weights(data_view, i, count), splat(1.0)
        prefetch_later_rows(hessian.scores, i)
        prefetch_later_rows(hessian.weights, i)
        prefetch_later_rows(hessian.row_norms, i)
        if not hessian.has_unit_weights:
            z, y = load(hessian.scores + i, LANES), load(data_view.targets + i, count)
            y = clip_targets(&hessian.header.target_range, y)
            multiplier = load_multipliers(&hessian.smoothing, i)
            compute_smoothed_derivative(&loss, z, y, multiplier, smoothing, &curvature)
        curvature = select_less(zero, weight, curvature, zero)
        store(hessian.weights + i, curvature, LANES)
        curved_count += select_less(zero, curvature, splat(1.0), zero)
        mean = madd(weight, curvature, mean)
        if hessian.row_norms:
            importance += apply_weight(
                weight, curvature * load(hessian.row_norms + i, LANES)
            )
    sums[CURVED_ROWS], sums[MEAN_WEIGHT] = reduce_sum(curved_count), reduce_sum(mean)
    sums[IMPORTANCE] = reduce_sum(importance)


cdef void sample_hessian_rows(
    const HessianOperation* hessian, const Block* block, double* sums
) noexcept nogil:
    """Drop rows at random, and scale up the others to keep the Hessian unbiased."""
    cdef const DatasetView* data_view = block.data_view
    cdef Py_ssize_t i, r, c, count, k = data_view.n_scores
    cdef vec probability, draw, row_norms, norm_factor, factor, one = splat(1.0)
    cdef vec rounding_shift = splat(2.0**52)  # Adding it rounds to an integer.
    cdef double[MAX_LANES] lanes
    cdef double per_column = 1.0 / (data_view.matrix.dim + 1)
    # The block's fraction of the sample is that of its rows or, if greater, importance.
    cdef double block_sample_size = hessian.sample_size * clamp(
        sums[IMPORTANCE] / hessian.last_importance,
        (block.stop - block.start) / <double>data_view.n_total_rows,
        1.0,
    )
    cdef double rate = block_sample_size / sums[IMPORTANCE] / data_view.n_total_rows
    cdef double min_probability = (
        MIN_RELATIVE_PROBABILITY * block_sample_size / sums[CURVED_ROWS]
    )
    sums[SAMPLED_ROWS] = sums[CURVED_ROWS]
    if not hessian.row_norms or 2 * block_sample_size >= sums[CURVED_ROWS]:
        return
    sums[SAMPLED_ROWS] = block_sample_size
    for i from block.start <= i < block.stop by LANES:
        count = count_lanes(i, block.stop)
        row_norms = load(hessian.row_norms + i, LANES)
        for r in range(count if k > 1 else 0):
            lanes[r] = compute_hessian_trace(hessian.weights + (i + r) * k, k)
        probability = (
            load(&lanes[0] if k > 1 else hessian.weights + i, count) * row_norms
        )
        probability *= splat(rate) * load_relative_weights(data_view, i, count)
        # A rare column must keep some rows, whatever their weights.
        norm_factor = vec_max(one, splat(4.0) * (row_norms * splat(per_column) - one))
        probability = vec_min(
            vec_max(splat(min_probability) * norm_factor, probability), one
        )
        # Multiples of the golden ratio spread the sample evenly over sorted data.
        draw = (splat(i) + get_lane_indices()) * splat(0.6180339887498949)
        draw += splat(hessian.sequence_start)
        draw = (draw - ((draw + rounding_shift) - rounding_shift)) + splat(0.5)
        factor = select_less(probability, draw, splat(0.0), one / probability)
        if k == 1:
            store(hessian.weights + i, factor * load(hessian.weights + i, count), LANES)
            continue
        store(lanes, factor, LANES)
        for r in range(count):
            for c in range((i + r) * k, (i + r + 1) * k):
                hessian.weights[c] *= lanes[r]


cdef void sum_hessian(
    const HessianOperation* hessian, Block block, double* sums
) noexcept nogil:
    cdef DatasetView data_view = block.data_view[0]
    if hessian.has_unit_weights:
        data_view.n_scores, block.data_view = 1, &data_view
    write_hessian_weights(hessian, &block, sums)
    if hessian.uses_traces:
        data_view.n_scores, block.data_view = 1, &data_view
    sample_hessian_rows(hessian, &block, sums)
    cdef GramPass task = GramPass(
        &data_view,
        block.start,
        block.stop,
        hessian.header.shift,
        hessian.weights,
        sums + SCALAR_COUNT,
        block.scratch,
    )
    dispatch_task(&task, data_view.matrix.storage)


cdef void apply_row_hessians(
    const RiskPass* task,
    Py_ssize_t first,
    Py_ssize_t size,
    double* products,
    double* out,
) noexcept nogil:
    """Multiply each row's products by its Hessian in the scores."""
    cdef const HessianProductOperation* hessian = (
        <const HessianProductOperation*>task.operation
    )
    cdef Py_ssize_t i, c, k = task.data_view.n_scores
    cdef const double* hessian_weights = hessian.weights + first * k
    cdef double weight, mean, term
    for i in range(size):
        weight, mean = get_normalized_weight(task.data_view, first + i), 0.0
        for c in range(k if k > 1 else 0):
            mean += hessian_weights[i * k + c] * products[i * k + c]
        for c in range(i * k, (i + 1) * k):
            term = hessian_weights[c] * (products[c] - mean)
            term += hessian.damping * products[c]
            out[c] = weight * term if weight else 0.0


cdef void write_extended_weights(
    const ExtendedWeightOperation* hessian, const Block* block
) noexcept nogil:
    """Damp each row by |u| over the distance to its minimum, as IRLS would.

    A row with a huge entry and u = 0 then never restricts a step.
    """
    cdef const DatasetView* data_view = block.data_view
    cdef const Loss* loss = &hessian.header.loss
    cdef Py_ssize_t i, count
    cdef vec z, y, u, multiplier, curvature, nearby_curvature, tolerance, distance
    cdef vec zero = splat(0.0)
    cdef vec smoothing = splat(hessian.smoothing.parameter)
    if data_view.n_scores > 1:
        for i in range(block.start, block.stop):
            write_extended_softmax_weights(hessian, data_view, i, block.scratch)
        return
    for i from block.start <= i < block.stop by LANES:
        count, z = count_lanes(i, block.stop), load(hessian.scores + i, LANES)
        y = clip_targets(
            &hessian.header.target_range, load(data_view.targets + i, count)
        )
        multiplier = load_multipliers(&hessian.smoothing, i)
        u = vec_abs(
            compute_smoothed_derivative(loss, z, y, multiplier, smoothing, &curvature)
        )
        distance = splat(1.0) + vec_abs(z)
        if loss.is_piecewise:
            tolerance = splat(EDGE_TOLERANCE) * (vec_abs(z) + vec_abs(y))
            compute_smoothed_derivative(
                loss, z - tolerance, y, multiplier, smoothing, &nearby_curvature
            )
            curvature = vec_max(curvature, nearby_curvature)
            compute_smoothed_derivative(
                loss, z + tolerance, y, multiplier, smoothing, &nearby_curvature
            )
            curvature = vec_max(curvature, nearby_curvature)
            distance = vec_abs(compute_residual(loss, z, y))
            distance += (splat(loss.conjugate_curvature) + smoothing) * u
        if hessian.base_duals:
            tolerance = compute_boundary_distance(
                loss, load(hessian.base_duals + i, LANES), y
            )
            curvature = select_less(zero, tolerance, curvature, zero)
        if loss.kind != LossKind.SQUARED_ERROR:
            curvature += select_less(
                zero, u, splat(hessian.damping) * u / distance, zero
            )
        curvature = select_less(
            zero, load_normalized_weights(data_view, i, count), curvature, zero
        )
        store(hessian.weights + i, curvature, LANES)


cdef void write_extended_softmax_weights(
    const ExtendedWeightOperation* hessian,
    const DatasetView* data_view,
    Py_ssize_t i,
    double* terms,
) noexcept nogil:
    cdef Py_ssize_t c, k = data_view.n_scores
    cdef Py_ssize_t label = get_label(data_view.targets[i], k)
    cdef double max_score
    cdef double others = compute_softmax_terms(
        hessian.scores + i * k, k, label, terms, &max_score
    )
    cdef bint has_weight = get_normalized_weight(data_view, i) > 0.0
    cdef double scale = has_weight / (others + terms[label])
    cdef double distance = 1.0 + max_score - hessian.scores[i * k + label]
    terms[label] += hessian.damping * others / distance
    for c in range(k):
        hessian.weights[i * k + c] = terms[c] * scale
        if hessian.base_duals and c != label and hessian.base_duals[i * k + c] == 0.0:
            hessian.weights[i * k + c] = 0.0
