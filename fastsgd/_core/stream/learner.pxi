# The object that owns a stream's state, runs its loop and reads the model.

TARGET_KINDS = {
    "real": REAL_TARGETS,
    "count": COUNT_TARGETS,
    "positive": POSITIVE_TARGETS,
    "binary": BINARY_TARGETS,
    "class": CLASS_TARGETS,
}


cdef class Learner:
    """The base class of the update rules. If `averaged`, the model is the average."""

    cdef StreamTask task
    cdef TargetKind target_kind
    cdef readonly Layout layout
    cdef readonly bint is_busy
    cdef bint is_averaged, accepts_any_storage
    cdef bint is_model_current  # Whether `model` and `intercept` are up to date.
    cdef Buffer model, intercept, scores, derivatives
    cdef Projection projection

    def __init__(self, Layout layout, loss, bint averaged, Projection projection):
        cdef Py_ssize_t k = layout.n_scores
        self.layout, self.is_averaged, self.projection = layout, averaged, projection
        self.target_kind = TARGET_KINDS[loss.targets]
        self.model, self.intercept = Buffer(layout.size), Buffer(k)
        self.scores, self.derivatives = Buffer(k * MAX_LANES), Buffer(pad_size(k))
        self.task.scores = self.scores.start
        self.task.derivatives = self.derivatives.start
        self.task.data_view.loss = convert_loss(loss)
        self.task.data_view.n_scores = k

    cdef Py_ssize_t prepare_rows(self, Py_ssize_t row_count) except -1 nogil:
        """Return how many of these rows one call of the loop can process."""
        return row_count

    cdef void write_columns(
        self, Py_ssize_t start, Py_ssize_t stop, bint averaged
    ) noexcept nogil:
        """Write these columns of `model`; a dense layout needs all columns."""

    cdef void write_intercept(self, bint averaged) noexcept nogil:
        pass

    cpdef bint supports_storage(self, bint sparse) noexcept:
        return self.accepts_any_storage or self.layout.by_feature == sparse

    cdef StreamCounters* get_counters(self) noexcept:
        flush_losses(&self.task)
        return &self.task.counters

    @property
    def counters(self):
        return self.get_counters()[0]

    def copy_counters(self, Learner source):
        self.get_counters()[0] = source.get_counters()[0]

    cdef raise_for_status(self, int status):
        if status == PROJECTION_RAISED:
            error, self.projection.error = self.projection.error, None
            raise error
        if status == DIVERGED:
            raise StepOverflow
        if status == OUT_OF_MEMORY:
            raise MemoryError("There is no memory for the entries of a row of X.")

    def learn(
        self,
        Dataset dataset,
        Py_ssize_t start,
        Py_ssize_t stop,
        cnp.ndarray predictions=None,
    ):
        """Learn these rows for one time slice, and return the next index.

        `predictions` is a contiguous float64 array, and receives k scores per row.
        """
        cdef StreamTask* task = &self.task
        cdef MatrixView matrix = dataset.view.matrix
        cdef int status = RUNNING
        cdef TimeSlice time_slice = start_time_slice()
        assert matrix.dim == self.layout.dim and not self.is_busy
        assert self.supports_storage(matrix.storage >= data.CSR32_F32)
        assert stop <= matrix.n_rows
        task.data_view, task.next_row, task.predictions = dataset.view, start, NULL
        if predictions is not None:
            task.predictions = <double*>cnp.PyArray_DATA(predictions)
        self.is_busy = True
        try:
            with nogil:
                while task.next_row < stop and status == RUNNING:
                    if not is_before_deadline(&time_slice):
                        break
                    task.stop = task.next_row + min(
                        time_slice.steps_per_check,
                        self.prepare_rows(stop - task.next_row),
                    )
                    status = dispatch_task(task, matrix.storage)
        finally:
            self.is_busy = self.is_model_current = False
        self.raise_for_status(status)
        return task.next_row

    def learn_row(self, X, y, row_weight, bint predicts, /):
        """Learn from one valid row, and return its scores if `predicts`, or else True.

        For anything else, return None.
        """
        cdef StreamTask* task = &self.task
        cdef MatrixView matrix
        cdef double target = convert_scalar(y), score
        cdef double weight = 1.0 if row_weight is None else convert_scalar(row_weight)
        cdef Py_ssize_t k = self.layout.n_scores
        cdef int status
        if self.is_busy or not (
            borrow_single_row(X, self.layout.dim, &matrix)
            and self.supports_storage(matrix.storage >= data.CSR32_F32)
            and self.is_valid_target(target)
            and 0.0 < weight < INFINITY
            and is_single_row_finite(&matrix)
        ):
            return None
        cdef bint has_score_array = predicts and count_score_axes(X, k)
        task.data_view.matrix, task.predictions = matrix, &score if predicts else NULL
        if has_score_array:
            out = allocate_row_scores(X, k)
            task.predictions = <double*>cnp.PyArray_DATA(out)
        task.data_view.targets, task.data_view.weights = &target, &weight
        task.next_row, self.is_busy = 0, True
        try:
            task.stop = self.prepare_rows(1)
            status = dispatch_task(task, matrix.storage)
        finally:
            self.is_busy = self.is_model_current = False
        if status != RUNNING:
            self.raise_for_status(status)
        if not predicts:
            return True
        return out if has_score_array else score

    cdef bint is_valid_target(self, double y) noexcept:
        if self.target_kind == BINARY_TARGETS:
            return y == 1.0 or y == 0.0 or y == -1.0
        if self.target_kind == CLASS_TARGETS:
            return 0.0 <= y < self.layout.n_scores and y == floor(y)
        if self.target_kind == POSITIVE_TARGETS:
            return 0.0 < y < INFINITY
        return is_finite(y) and (self.target_kind == REAL_TARGETS or y >= 0.0)

    cdef void update_model(self, bint averaged) noexcept:
        if not self.is_model_current or averaged != self.is_averaged:
            self.write_columns(0, self.layout.dim, averaged)
            self.write_intercept(averaged)
            self.is_model_current = averaged == self.is_averaged

    cdef get_model_views(self):
        intercept = self.intercept.array()
        return (
            self.layout.view(self.model.array()),
            intercept if self.layout.n_scores > 1 else self.intercept.start[0],
        )

    def read_point(self, bint last=False):
        """Return views of (coefficients, intercept), valid until the next call."""
        self.update_model(self.is_averaged and not last)
        return self.get_model_views()

    def score_sparse_rows(self, Matrix X not None):
        """Return the scores of a CSR matrix, of shape (n,) or (n, k)."""
        cdef const MatrixView* matrix = &X.view
        cdef cnp.npy_intp[2] shape = [matrix.n_rows, self.layout.n_scores]
        assert matrix.dim == self.layout.dim and matrix.indptr and matrix.n_rows
        out = cnp.PyArray_EMPTY(1 + (shape[1] > 1), shape, cnp.NPY_DOUBLE, 0)
        cdef double* scores = <double*>cnp.PyArray_DATA(out)
        if matrix.storage == data.CSR32_F32:
            compute_sparse_scores(self, matrix, scores, <Csr32F32*>NULL)
        elif matrix.storage == data.CSR32_F64:
            compute_sparse_scores(self, matrix, scores, <Csr32F64*>NULL)
        elif matrix.storage == data.CSR64_F32:
            compute_sparse_scores(self, matrix, scores, <Csr64F32*>NULL)
        else:
            compute_sparse_scores(self, matrix, scores, <Csr64F64*>NULL)
        return out

    def score_row(self, X, /):
        """Return the scores of one valid row. For anything else, return None."""
        cdef MatrixView matrix
        cdef Py_ssize_t c, dim = self.layout.dim, k = self.layout.n_scores
        cdef double score
        cdef double* scores = &score
        if not borrow_single_row(X, dim, &matrix):
            return None
        cdef bint is_sparse = matrix.storage == data.CSR32_F64
        if k > 1 and self.layout.by_feature and not is_sparse:
            return None
        cdef bint has_score_array = count_score_axes(X, k)
        if has_score_array:
            out = allocate_row_scores(X, k)
            scores = <double*>cnp.PyArray_DATA(out)
        if is_sparse:
            compute_sparse_scores(self, &matrix, scores, <Csr32F64*>NULL)
        elif matrix.storage == data.DENSE_F32:
            compute_dense_scores(self, &matrix, scores, <DenseF32*>NULL)
        else:
            compute_dense_scores(self, &matrix, scores, <DenseF64*>NULL)
        for c in range(k):
            if not is_finite(scores[c]):
                return None
        return out if has_score_array else score

    def get_state_views(self):
        """Return writable views of the state, by their keys in stored streams."""
        cdef StreamCounters* counters = self.get_counters()
        self.is_model_current = False
        return {
            "row_count": borrow_array(self, &counters.row_count, (), cnp.NPY_INT64),
            "rows": borrow_array(self, &counters.step_count, (), cnp.NPY_INT64),
            "ignored": borrow_array(self, &counters.ignored_count, (), cnp.NPY_INT64),
            "mean_weight": borrow_array(self, &counters.mean_weight),
            "loss_sum": borrow_array(self, &counters.loss_sum),
            "scored_weight": borrow_array(self, &counters.scored_weight),
        }

    def is_state_valid(self):
        """Return whether the counts and indices in a restored state are in range."""
        cdef StreamCounters* counters = self.get_counters()
        return (
            0 <= counters.ignored_count <= counters.step_count <= MAX_STORED_COUNT
            and 0 <= counters.row_count <= MAX_STORED_COUNT
            and counters.mean_weight >= 0
        )


cdef void compute_dense_scores(
    Learner learner, const MatrixView* matrix, double* scores, Dense* row_type
) noexcept:
    """Write the k scores of the first row."""
    cdef Py_ssize_t c, k = learner.layout.n_scores
    cdef Dense row
    learner.update_model(learner.is_averaged)
    get_row(matrix, 0, &row)
    compute_row_products(&row, NULL, learner.model.start, k, scores)
    for c in range(k):
        scores[c] += learner.intercept.start[c]


cdef void update_stored_columns(
    Learner learner, const MatrixView* matrix, Sparse* row_type
) noexcept:
    """Update the model's intercept, and at least the columns that `matrix` stores."""
    cdef Py_ssize_t i, j, entry_count = get_row_start(matrix, matrix.n_rows, row_type)
    cdef Sparse row
    if not learner.layout.by_feature or entry_count >= matrix.dim:
        learner.update_model(learner.is_averaged)
    elif not learner.is_model_current:
        get_row(matrix, 0, &row)
        for i in range(entry_count):  # The other rows' entries follow the first's.
            j = row.indices[i]
            learner.write_columns(j, j + 1, learner.is_averaged)
        learner.write_intercept(learner.is_averaged)


cdef void compute_sparse_scores(
    Learner learner, const MatrixView* matrix, double* scores, Sparse* row_type
) noexcept:
    """Write k scores for each row."""
    cdef Py_ssize_t i, c, entry, k = learner.layout.n_scores
    cdef Py_ssize_t column_stride = k if learner.layout.by_feature else 1
    cdef Py_ssize_t score_stride = (
        1 if learner.layout.by_feature else pad_size(matrix.dim)
    )
    cdef const double* model
    cdef double total
    cdef Sparse row
    update_stored_columns(learner, matrix, row_type)
    for i in range(matrix.n_rows):
        get_row(matrix, i, &row)
        for c in range(k):
            model, total = learner.model.start + c * score_stride, 0.0
            for entry in range(row.size):
                total += row.values[entry] * model[row.indices[entry] * column_stride]
            scores[i * k + c] = total + learner.intercept.start[c]


class StepOverflow(OverflowError):
    """A row would have made the model overflow, and was not learned."""
