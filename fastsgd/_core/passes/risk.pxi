# The loss and its gradient, summed over a block of rows in one reading.


ctypedef void (*TileTerms)(
    const RiskPass* task,
    Py_ssize_t first,
    Py_ssize_t size,
    double* z,
    double* derivatives,
) noexcept nogil


# Takes the rows' products with `point`, lets `terms` turn them into derivatives, and
# adds the rows times those to `gradient`. Sums use the weights p = s / Σs. What is NULL
# is skipped.
cdef struct RiskPass:
    const DatasetView* data_view
    Py_ssize_t start, stop
    const double* shift
    Point point
    TileTerms terms
    const Operation* operation  # for `terms`
    double* scratch
    double* scores  # k per row, from `start` on
    double* sums
    Point gradient
    # With double-double products, `terms` finds the sizes of each score's terms in
    # its last argument, and the gradient's low parts lie `low_offset` further on.
    bint is_extended
    Py_ssize_t low_offset
    Point point_low


cdef inline Py_ssize_t get_tile_buffer_size(Py_ssize_t k) noexcept nogil:
    return pad_size((MAX_TILE_ROWS + QUAD) * k + MAX_LANES)


cdef inline void prefetch_later_rows(
    const double* row_values, Py_ssize_t i
) noexcept nogil:
    # Read in bursts, between tiles of X, these arrays defeat the hardware prefetcher.
    if row_values:
        prefetch(row_values + i + 2 * MAX_TILE_ROWS)


cdef inline vec load_normalized_weights(
    const DatasetView* data_view, Py_ssize_t i, Py_ssize_t count
) noexcept nogil:
    prefetch_later_rows(data_view.targets, i)
    prefetch_later_rows(data_view.weights, i)
    return (
        load_relative_weights(data_view, i, count) * splat(1.0 / data_view.n_total_rows)
    )


cdef inline double get_normalized_weight(
    const DatasetView* data_view, Py_ssize_t i
) noexcept nogil:
    return get_relative_weight(data_view, i) / data_view.n_total_rows


cdef inline vec apply_weight(vec weight, vec term) noexcept nogil:
    # A row of weight 0 contributes 0, even at an infinite loss.
    return select_less(splat(0.0), weight, weight * term, splat(0.0))


cdef void sum_scalar_losses(
    const RiskPass* task,
    Py_ssize_t first,
    Py_ssize_t size,
    double* z,
    double* derivatives,
) noexcept nogil:
    cdef const DatasetView* data_view = task.data_view
    cdef Py_ssize_t i, count
    cdef vec y, weight, derivative, losses = splat(0.0)
    for i from 0 <= i < size by LANES:
        count = count_lanes(i, size)
        y = load(data_view.targets + first + i, count)
        weight = load_normalized_weights(data_view, first + i, count)
        if task.sums:
            losses += apply_weight(
                weight, compute_loss(data_view.loss, load(z + i, LANES), y)
            )
        if task.gradient.coefficients:
            derivative = compute_derivative(
                data_view.loss, load(z + i, LANES), y, splat(1.0)
            )
            store(derivatives + i, apply_weight(weight, derivative), LANES)
    if task.sums:
        task.sums[0] += reduce_sum(losses)


cdef void sum_multiclass_losses(
    const RiskPass* task,
    Py_ssize_t first,
    Py_ssize_t size,
    double* z,
    double* derivatives,
) noexcept nogil:
    cdef const DatasetView* data_view = task.data_view
    cdef Py_ssize_t i, label, k = data_view.n_scores
    cdef double y, weight, losses = 0.0
    for i in range(first, first + size):
        y, weight = data_view.targets[i], get_normalized_weight(data_view, i)
        if weight == 0.0:
            memset(derivatives, 0, k * sizeof(double))
        else:
            if task.sums:
                label = get_label(y, k)
                losses += weight * compute_multiclass_loss(
                    data_view.loss, z, k, label, derivatives
                )
            if task.gradient.coefficients:
                compute_row_derivatives(data_view.loss, z, k, y, weight, derivatives)
        z += k
        derivatives += k
    if task.sums:
        task.sums[0] += losses


cdef inline void run_risk_pass(
    RiskPass* task, Row* row_type, Py_ssize_t k
) noexcept nogil:
    cdef Tile tile = Tile(&task.data_view.matrix, task.shift, 0, 0, NULL, 0)
    cdef Py_ssize_t first, i, c, product_count
    cdef Py_ssize_t rows = get_tile_row_count(tile.matrix, row_type, k)
    cdef double* z = task.scratch
    cdef double* derivatives = task.scratch + get_tile_buffer_size(k)
    cdef bint needs_products = task.point.coefficients != NULL
    cdef bint needs_gradient = task.gradient.coefficients != NULL
    cdef vec derivative_sum = splat(0.0)
    cdef Row row
    for first from task.start <= first < task.stop by rows:
        tile.first, tile.size = first, min(rows, task.stop - first)
        if needs_products or needs_gradient:
            product_count = (k + 1) // 2 * (needs_products + needs_gradient)
            start_prefetch(&tile, first + rows, product_count, row_type)
        if needs_products and task.is_extended:
            compute_extended_scores(
                task.data_view, &tile, &row, task.point, task.point_low, z, derivatives
            )
        elif needs_products:
            multiply_tile(&tile, row_type, task.point.coefficients, z, k, False)
            for i in range(tile.size):
                for c in range(k):
                    z[i * k + c] += task.point.intercept[c]
        elif task.point.intercept:
            for i in range(tile.size):
                for c in range(k):
                    z[i * k + c] = task.point.intercept[c]
        if task.scores:
            i = (first - task.start) * k
            memcpy(task.scores + i, z, tile.size * k * sizeof(double))
        task.terms(task, first, tile.size, z, derivatives)
        if not needs_gradient:
            continue
        if task.is_extended:
            add_extended_gradient(
                task.data_view, &tile, &row, derivatives, task.gradient, task.low_offset
            )
            continue
        memset(derivatives + tile.size * k, 0, (QUAD * k + MAX_LANES) * sizeof(double))
        multiply_tile(&tile, row_type, task.gradient.coefficients, derivatives, k, True)
        if k == 1:
            for i from 0 <= i < tile.size by LANES:
                derivative_sum += load(derivatives + i, LANES)
        else:
            for i in range(tile.size):
                for c in range(k):
                    task.gradient.intercept[c] += derivatives[i * k + c]
    if needs_gradient:
        task.gradient.intercept[0] += reduce_sum(derivative_sum)


cdef RiskPass make_risk_pass(
    const DatasetView* data_view, double* scratch
) noexcept nogil:
    """Return a pass that sums the loss, with nothing yet to read or write."""
    cdef RiskPass task
    memset(&task, 0, sizeof(task))
    task.data_view, task.scratch, task.terms = data_view, scratch, sum_scalar_losses
    if data_view.n_scores > 1:
        task.terms = sum_multiclass_losses
    return task


cdef Buffer allocate_scratch(Py_ssize_t k):
    return Buffer(2 * get_tile_buffer_size(k))


cdef class Model:
    """Coefficients and intercepts, laid out for passes over one storage."""

    cdef Buffer buffer
    cdef Point point

    def __init__(self, Layout layout, coefficients, intercept):
        cdef Py_ssize_t c, k = layout.n_scores
        self.buffer = layout.pack(coefficients, k)
        self.point = Point(self.buffer.start, self.buffer.start + layout.size)
        for c in range(k):
            self.point.intercept[c] = intercept if k == 1 else intercept[c]

    cdef run_pass(
        self, Dataset dataset, start, stop, double* scores, double* value, is_extended
    ):
        cdef Buffer scratch = allocate_scratch(dataset.view.n_scores)
        cdef RiskPass task = make_risk_pass(&dataset.view, scratch.start)
        task.start, task.stop, task.point = start, stop, self.point
        task.scores, task.sums, task.is_extended = scores, value, is_extended
        with nogil:
            dispatch_task(&task, task.data_view.matrix.storage)

    def compute_mean_loss(self, Dataset dataset, is_extended, start, stop):
        """Return these rows' fraction of the weighted mean loss."""
        cdef double value = 0.0
        self.run_pass(dataset, start, stop, NULL, &value, is_extended)
        return value

    def compute_scores(self, Dataset dataset, start, stop):
        cdef Buffer scores = Buffer((stop - start) * dataset.view.n_scores)
        self.run_pass(dataset, start, stop, scores.start, NULL, False)
        return scores.array().reshape(stop - start, -1)

    def compute_penalty(self, double l2, double l1):
        cdef Py_ssize_t size = self.point.intercept - self.point.coefficients
        return compute_penalty(self.point.coefficients, size, l2, l1)


cdef class RiskGradient(Source):
    """The gradient of the mean loss, gathered one block of rows per call."""

    cdef RiskPass task
    cdef Dataset dataset
    cdef Buffer scratch
    cdef Py_ssize_t block_rows

    def __init__(self, Dataset dataset, Py_ssize_t block_rows):
        self.dataset, self.block_rows = dataset, block_rows
        self.scratch = allocate_scratch(dataset.view.n_scores)
        self.task = make_risk_pass(&dataset.view, self.scratch.start)

    cdef GradientStatus compute_gradient(
        self, Point point, Py_ssize_t _coordinate, Point gradient
    ) except? OVERFLOWED nogil:
        cdef RiskPass* task = &self.task
        cdef Py_ssize_t n = task.data_view.matrix.n_rows
        task.point, task.gradient = point, gradient
        task.start = task.stop % n
        task.stop = min(task.start + self.block_rows, n)
        dispatch_task(task, task.data_view.matrix.storage)
        return READY if task.stop == n else PENDING
