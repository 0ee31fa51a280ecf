# A stream's loop: each row is weighted, scored and passed to one of two update rules.

cdef enum:
    LOSS_QUEUE_SIZE = 32  # A multiple of every vector width.
    MIN_ADAPTIVE_PREFETCH_SIZE = 1 << 16  # Fewer doubles stay in the L2 cache.


cdef struct StreamCounters:
    int64_t row_count  # It includes the rows of weight 0, unlike `step_count`.
    int64_t step_count, ignored_count
    double mean_weight
    double loss_sum, scored_weight


# Losses are queued, to be computed a vector at a time and off the critical path. The
# queue is flushed when it is full, and before the counters are read.
cdef struct LossQueue:
    Py_ssize_t size
    double[LOSS_QUEUE_SIZE] scores, targets, weights


cdef struct StreamTask:
    DatasetView data_view
    Py_ssize_t next_row, stop
    Filter* filter  # or NULL
    double* predictions  # k per row, or NULL
    ScheduledRule scheduled
    StreamCounters counters
    LossQueue queue
    double* scores
    double* derivatives


cdef inline void accumulate_loss(
    StreamCounters* counters, double loss, double weight
) noexcept nogil:
    counters.loss_sum += weight * loss
    counters.scored_weight += weight


cdef void flush_losses(StreamTask* task) noexcept nogil:
    cdef LossQueue* queue = &task.queue
    cdef double[LOSS_QUEUE_SIZE] losses
    cdef Py_ssize_t i
    for i from 0 <= i < queue.size by LANES:
        store(
            &losses[i],
            compute_loss(
                task.data_view.loss,
                load(&queue.scores[i], LANES),
                load(&queue.targets[i], LANES),
            ),
            LANES,
        )
    for i in range(queue.size):  # In order, so the sum is independent of batching.
        accumulate_loss(&task.counters, losses[i], queue.weights[i])
    queue.size = 0


cdef void record_softmax_loss(StreamTask* task, double y, double weight) noexcept nogil:
    cdef Py_ssize_t k = task.data_view.n_scores, label = get_label(y, k)
    cdef double loss = compute_softmax_loss(task.scores, k, label, task.derivatives)
    accumulate_loss(&task.counters, loss, weight)


cdef inline void record_loss(StreamTask* task, double y, double weight) noexcept nogil:
    cdef LossQueue* queue = &task.queue
    cdef Py_ssize_t index = queue.size
    if task.data_view.n_scores > 1:
        record_softmax_loss(task, y, weight)
        return
    queue.scores[index] = task.scores[0]
    queue.targets[index], queue.weights[index] = y, weight
    queue.size += 1
    if queue.size == LOSS_QUEUE_SIZE:
        flush_losses(task)


cdef inline void prefetch_model(
    StreamTask* task, Py_ssize_t i, Sparse* row_type
) noexcept nogil:
    cdef IterateState* state = task.scheduled.iterate
    cdef Sparse row
    cdef Py_ssize_t j
    if not task.filter:
        prefetch_coefficients(
            state, &task.data_view.matrix, i, row_type, state.n_scores
        )
    elif task.filter.dim * task.filter.record_size >= MIN_ADAPTIVE_PREFETCH_SIZE:
        get_row(&task.data_view.matrix, i, &row)
        for j in range(row.size):
            prefetch(get_record(task.filter, row.indices[j]))


cdef int run_stream_steps(StreamTask* task, Row* row_type) noexcept nogil:
    cdef DatasetView* data_view = &task.data_view
    cdef StreamCounters* counters = &task.counters
    cdef Py_ssize_t i, k = data_view.n_scores
    cdef ScheduledRule* rule = &task.scheduled
    cdef double* scores = task.scores
    cdef double* derivatives = task.derivatives
    cdef Row row
    cdef bint is_learned = True
    cdef double y, weight, mean_weight, relative_weight
    cdef StepStatus status = RUNNING
    while task.next_row < task.stop:
        i = task.next_row
        y = data_view.targets[i]
        weight = data_view.weights[i] if data_view.weights else 1.0
        if Row in Sparse:
            prefetch_model(task, min(i + 2, data_view.matrix.n_rows - 1), row_type)
        get_row(&data_view.matrix, i, &row)
        if task.filter and not gather_entries(task.filter, &row):
            status = OUT_OF_MEMORY
            break
        if task.predictions and not task.filter:
            predict_scheduled_row(rule, &row, task.predictions + i * k)
        if not weight > 0.0:
            if task.predictions and task.filter:
                predict_entries(task.filter, task.predictions + i * k)
            counters.row_count += 1
            task.next_row += 1
            continue
        mean_weight, relative_weight = counters.mean_weight, 1.0
        if weight != mean_weight:
            mean_weight += (weight - mean_weight) / (counters.step_count + 1)
            relative_weight = weight / mean_weight
        if task.filter:
            status = take_filter_step(
                task.filter, y, relative_weight, scores, &is_learned
            )
            if task.predictions:
                memcpy(task.predictions + i * k, scores, k * sizeof(double))
        elif (Row in Dense or Row is Csr32F64) and k == 1:
            status = take_scheduled_step(
                rule, data_view, i, &row, relative_weight, scores, derivatives, True
            )
        else:
            status = take_scheduled_step(
                rule, data_view, i, &row, relative_weight, scores, derivatives, False
            )
        if status != RUNNING:
            break
        record_loss(task, y, weight)
        counters.ignored_count += not is_learned
        counters.step_count, counters.mean_weight = counters.step_count + 1, mean_weight
        counters.row_count += 1
        task.next_row += 1
    return status
