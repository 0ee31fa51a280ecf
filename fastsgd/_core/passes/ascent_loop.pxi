# The loop of stochastic dual coordinate ascent (solver/dual_ascent.pyx): sample a row,
# improve its u, and move the coefficients with it. Each coefficient is a clipped soft
# threshold of its `prox_input`, so l1 and boxes need no lazy updates.


cdef enum:
    PAGE_STRIDE = 512  # At most a page of values or indices.
    MAX_CACHED_COEFFICIENTS = 1 << 16  # These stay in the core's own cache.
    MAX_UNCHANGED_COUNT = 100  # It must fit in a byte.
    # Steps ahead at which a row is prefetched; heuristic. Sparse rows take less time.
    DENSE_LOOKAHEAD = 2
    SPARSE_LOOKAHEAD = 6


cdef void touch_pages(Block* block, Row* _row_type) noexcept nogil:
    """Fault the rows in from a file in order, which lets the system read ahead."""
    cdef const MatrixView* matrix = &block.data_view.matrix
    cdef Row row
    cdef Py_ssize_t j, size = get_row_start(matrix, block.stop, &row)
    get_row(matrix, block.start, &row)
    size -= get_row_start(matrix, block.start, &row)
    for j from 0 <= j < size by PAGE_STRIDE:
        block.scratch[0] += row.values[j]
        if Row in Sparse:
            block.scratch[0] += row.indices[j]


cdef void read_pages(const Block* block) noexcept nogil:
    dispatch_task(<Block*>block, block.data_view.matrix.storage)


cdef struct ScoreSums:
    const double* prox_input
    const double* inverse_metric
    Bounds bounds
    vec threshold
    const double* thresholds
    # Swapping a pair of sums keeps two chains of additions in flight.
    vec score, other_score, diagonal, other_diagonal


cdef inline void add_score_terms(
    ScoreSums* sums, vec x, Py_ssize_t index, Py_ssize_t count, int step_flags
) noexcept nogil:
    cdef vec w, inverse_metric = load(sums.inverse_metric + index, count)
    cdef vec argument = load(sums.prox_input + index, count)
    cdef vec scaled = x * inverse_metric
    cdef vec threshold = sums.threshold
    if step_flags:
        if step_flags & HAS_THRESHOLDS:
            threshold = load(sums.thresholds + index, count)
        w = minimize_separable(
            argument,
            inverse_metric,
            threshold,
            &sums.bounds,
            index,
            count,
            step_flags,
        )
        sums.score, sums.other_score = sums.other_score, madd(x, w, sums.score)
    else:
        sums.score, sums.other_score = (
            sums.other_score, madd(scaled, argument, sums.score)
        )
    sums.diagonal, sums.other_diagonal = (
        sums.other_diagonal, madd(scaled, x, sums.diagonal)
    )


cdef inline double compute_scores_and_diagonal(
    AscentTask* task,
    Row* row,
    Row* later_row,
    const double* shift,
    double* scores,
    double* diagonals,
    Py_ssize_t k,
    int step_flags,
) noexcept nogil:
    """Write the row's scores, and return their derivative in -p·u."""
    cdef ScoreSums sums
    cdef Py_ssize_t c, j, index, count, last
    cdef double diagonal = 0.0
    cdef vec x
    sums.prox_input = task.prox_input
    sums.inverse_metric = task.inverse_metric
    sums.bounds = task.bounds
    sums.threshold, sums.thresholds = splat(task.threshold), task.thresholds
    if Row in Dense:
        last = get_last_chunk_start(row.size)
        for c in range(k):
            sums.score = sums.other_score = splat(0.0)
            sums.diagonal = sums.other_diagonal = splat(0.0)
            index = c * pad_size(row.size)
            for j from 0 <= j < last by LANES:
                prefetch(later_row.values + j)
                x = load_shifted_chunk(row, j, LANES, shift)
                add_score_terms(&sums, x, index + j, LANES, step_flags)
            x = load_shifted_chunk(row, last, row.size - last, shift)
            add_score_terms(&sums, x, index + last, LANES, step_flags)
            scores[c] = reduce_sum(sums.score + sums.other_score)
            diagonals[c] = reduce_sum(sums.diagonal + sums.other_diagonal)
    else:
        for c from 0 <= c < k by LANES:
            sums.score = sums.other_score = splat(0.0)
            sums.diagonal = sums.other_diagonal = splat(0.0)
            count = count_lanes(c, k)
            for j in range(row.size):
                x = splat(get_entry(row, j, shift))
                add_score_terms(&sums, x, row.indices[j] * k + c, count, step_flags)
            store(scores + c, sums.score + sums.other_score, count)
            store(diagonals + c, sums.diagonal + sums.other_diagonal, count)
    for c in range(k):
        index = task.coefficient_count + c
        scores[c] += task.prox_input[index] * task.inverse_metric[index]
        diagonal = max(diagonal, diagonals[c] + task.inverse_metric[index])
    return diagonal


cdef inline void compute_softmax_dual_step(
    const Loss* loss,
    const double* scores,
    Py_ssize_t k,
    double y,
    const double* u,
    double diagonal,
    double* changes,
) noexcept nogil:
    """Move u towards the derivative, as far as the entropy's curvature allows."""
    cdef Py_ssize_t c, label = get_label(y, k)
    cdef double square = 0.0, concavity = 1e-300
    compute_row_derivatives(loss[0], scores, k, y, 1.0, changes)
    for c in range(k):
        concavity += (changes[c] - u[c]) ** 2 / (
            max(changes[c], u[c]) + (c == label) + 1e-100
        )
        changes[c] -= u[c]
        square += changes[c] * changes[c]
    for c in range(k):
        changes[c] *= concavity / (concavity + diagonal * square)


cdef inline double compute_row_scores(
    AscentTask* task,
    Row* row,
    Row* later_row,
    double* scores,
    double* scratch,
    Py_ssize_t k,
) noexcept nogil:
    """Inline the products for the common cases, so that their branches compile away."""
    cdef int flags = task.step_flags
    if k > 1 or task.shift:
        return compute_scores_and_diagonal(
            task, row, later_row, task.shift, scores, scratch, k, flags
        )
    if flags == 0:
        return compute_scores_and_diagonal(
            task, row, later_row, NULL, scores, scratch, 1, 0
        )
    if flags == HAS_L1:
        return compute_scores_and_diagonal(
            task, row, later_row, NULL, scores, scratch, 1, HAS_L1
        )
    return compute_scores_and_diagonal(
        task, row, later_row, NULL, scores, scratch, 1, flags
    )


cdef inline void run_ascent_loop(
    AscentTask* task, Row* _row_type, Py_ssize_t k
) noexcept nogil:
    cdef DatasetView data_view = task.data_view
    cdef Loss loss = task.loss
    cdef TargetRange target_range = task.target_range
    cdef SamplerState* sampler_state = task.sampler
    cdef Row row, later_row
    cdef Py_ssize_t _, c, j
    cdef Py_ssize_t distance = DENSE_LOOKAHEAD if Row in Dense else SPARSE_LOOKAHEAD
    cdef int64_t i, later_index, indptr_index
    cdef double weight, diagonal, square, dual_increase = 0.0, dual_residual = 0.0
    cdef double scalar_score, scalar_change
    cdef double* scores = &scalar_score if k == 1 else task.scratch
    cdef double* changes = &scalar_change if k == 1 else task.scratch + pad_size(k)
    cdef double* u
    cdef vec y, new_dual
    for _ in range(task.step_count):
        i = peek_index(sampler_state, 0)
        later_index = peek_index(sampler_state, distance)
        if Row in Sparse:
            indptr_index = peek_index(sampler_state, 2 * distance)
            prefetch_indptr(&data_view.matrix, indptr_index, &row)
            if task.coefficient_count > MAX_CACHED_COEFFICIENTS:
                get_row(&data_view.matrix, peek_index(sampler_state, 2), &row)
                for j in range(row.size):
                    prefetch(task.prox_input + row.indices[j] * k)
                    prefetch(task.inverse_metric + row.indices[j] * k)
        get_row(&data_view.matrix, later_index, &later_row)
        if Row in Sparse:
            prefetch_row(&later_row, task.typical_row_size)
        prefetch(data_view.targets + later_index)
        prefetch(task.duals + later_index * k)
        prefetch(task.unchanged_counts + later_index)
        if data_view.weights:
            prefetch(data_view.weights + later_index)
        draw_index(sampler_state)
        get_row(&data_view.matrix, i, &row)
        weight, u = get_normalized_weight(&data_view, i), task.duals + i * k
        diagonal = compute_row_scores(task, &row, &later_row, scores, changes, k)
        diagonal = max(weight * diagonal, 1e-150)
        if k == 1:
            y = clip_targets(&target_range, splat(data_view.targets[i]))
            new_dual = compute_dual_step(
                &loss, splat(scores[0]), y, splat(u[0]), splat(diagonal)
            )
            changes[0] = get_lane(new_dual, 0) - u[0]
        else:
            compute_softmax_dual_step(
                &loss, scores, k, data_view.targets[i], u, diagonal, changes
            )
        square = 0.0
        for c in range(k):
            u[c] += changes[c]
            square += changes[c] * changes[c]
            changes[c] *= -weight
            task.prox_input[task.coefficient_count + c] += changes[c]
        task.unchanged_counts[i] = (
            min(task.unchanged_counts[i] + 1, MAX_UNCHANGED_COUNT) * (square == 0.0)
        )
        if square != 0.0:
            square = weight * square * diagonal
            dual_increase += square
            dual_residual += square * (1.0 + diagonal * task.typical_hessian_weight)
            if k > 1 or task.shift:
                add_row(&row, task.shift, changes, k, task.prox_input)
            else:
                add_row(&row, NULL, changes, 1, task.prox_input)
    task.dual_increase += dual_increase
    task.dual_residual += dual_residual


cdef void select_ascent_loop(AscentTask* task, Row* row_type) noexcept nogil:
    cdef Py_ssize_t k = task.data_view.n_scores
    if k > 1:
        run_ascent_loop(task, row_type, k)
    else:
        run_ascent_loop(task, row_type, 1)


cdef void run_ascent(AscentTask* task) noexcept nogil:
    dispatch_task(task, task.data_view.matrix.storage)
