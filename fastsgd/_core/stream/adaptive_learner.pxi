# The learner that owns the filter's memory.

# In the order of `FilterStatistics`.
STATISTIC_NAMES = (
    "steps",
    "row_weight",
    "penalty_weight",
    "inherited_weight",
    "inherited_precision",
    "prior_precision",
    "hypergradient_norm",
    "synchronized_prior",
    "residual_scale",
    "derivative_scale",
    "curvature_scale",
    "cusum",
    "change_step",
    "awaits_first_event",
    "total_curvature",
    "pending_correction",
    "mean_sensitivity",
)
cdef double STATIONARY_WEIGHT = 0.9  # The first expert's initial weight.


cdef class AdaptiveLearner(Learner):
    """The filter, with no column touched.

    `box` is (lower, upper). `centered_columns` is sorted, and lists every column if
    `has_covariance`. Each row weighs `weight_growth` times the one before it, and also
    in proportion to its step if `weighs_by_step`. One that `is_temporary` will learn
    only a few rows.
    """

    cdef Filter state
    cdef BoxBounds box
    cdef dict buffers
    cdef object permanent_columns, touched_columns
    cdef bint has_untouched_coefficients

    def __init__(
        self,
        loss,
        Layout layout,
        bint fit_intercept,
        double l2,
        double l1,
        box,
        Projection projection,
        gains,
        double weight_growth,
        bint weighs_by_step,
        bint has_covariance,
        centered_columns,
        centers,
        initial_coefficients,
        bint is_temporary,
    ):
        super().__init__(layout, loss, False, projection)
        cdef Filter* state = &self.state
        cdef Py_ssize_t k = layout.n_scores, dim = layout.dim
        self.task.filter, self.buffers, self.accepts_any_storage = state, {}, True
        state.loss, state.target_kind = self.task.data_view.loss, self.target_kind
        state.dim, state.n_scores, state.model_size = dim, k, layout.size
        state.column_stride = k if layout.by_feature else 1
        state.score_stride = 1 if layout.by_feature else pad_size(dim)
        state.fit_intercept, state.l2, state.l1 = fit_intercept, l2, l1
        state.weight_growth, state.weighs_by_step = weight_growth, weighs_by_step
        state.statistics.row_weight = state.statistics.prior_precision = 1.0
        # The correction assumes that nothing takes a step back.
        state.corrects_curvature = (
            not (state.loss.is_piecewise or l1 or weighs_by_step)
            and weight_growth == 1.0
            and box is None
            and projection is None
        )
        self.set_gains(gains)
        self.allocate_records(projection is not None, is_temporary)
        self.set_centers(centered_columns, centers)
        if box is not None:
            self.box = BoxBounds(layout, box[0], box[1])
            state.bounds = &self.box.bounds
        if initial_coefficients is not None:
            self.buffers["initial"] = layout.pack(initial_coefficients)
            state.initial_coefficients = (<Buffer>self.buffers["initial"]).start
        self.has_untouched_coefficients = (
            initial_coefficients is not None
            or projection is not None
            or box is not None and self.box.excludes_zero
        )
        if has_covariance:
            assert state.entries.permanent_count == dim + 1
            state.width = pad_size(dim + 1)
            state.covariance = self.allocate(
                "covariance", k * state.width * state.width
            )
            state.applied_l2 = self.allocate("applied_l2", k * state.width)
            state.directions = self.allocate("directions", k * state.width)
        if projection is not None:
            state.projection = <void*>projection
            state.backup = self.allocate("backup", state.mutable_size)
            state.inverse_metric = self.allocate("inverse_metric", 2 * layout.size)
            projection.set_inverse_metric(state.inverse_metric)
            if initial_coefficients is not None:
                self.get_projected_view()[...] = initial_coefficients
        update_prior(state)

    def __dealloc__(self):
        free(self.state.entries.memory)

    cdef double* allocate(self, str name, Py_ssize_t size) except NULL:
        cdef Buffer buffer = Buffer(size)
        self.buffers[name] = buffer
        return buffer.start

    cdef double* allocate_small_pages(self, Py_ssize_t size) except NULL:
        """Huge pages and reused heap memory take too long to clear for a few rows."""
        try:
            pages = mmap(-1, (size + MAX_LANES) * sizeof(double), access=ACCESS_COPY)
        except OSError:
            message = f"There is no memory for {self.state.dim:,} columns."
            raise MemoryError(message) from None
        cdef Buffer buffer = Buffer(size, np.frombuffer(pages))
        self.buffers["records"] = buffer
        return buffer.start

    cdef get_array(self, str name):
        return (<Buffer>self.buffers[name]).array()

    cdef set_gains(self, gains):
        cdef Filter* state = &self.state
        cdef Py_ssize_t e, count = len(gains)
        assert count in (1, 2, EXPERT_COUNT)
        state.expert_count = count
        for e in range(EXPERT_COUNT):
            state.gains[e] = gains[e] if e < count else 1.0
            state.inverse_gains[e] = 1.0 / state.gains[e]
        state.initial_expert_weights[0] = STATIONARY_WEIGHT if count > 1 else 1.0
        for e in range(1, count):
            state.initial_expert_weights[e] = (1.0 - STATIONARY_WEIGHT) / (count - 1)
        state.expert_weights = state.initial_expert_weights

    cdef allocate_records(self, bint has_projection, bint is_temporary):
        cdef Filter* state = &self.state
        cdef Py_ssize_t k = state.n_scores
        state.record_size = HEADER_SIZE + k * BLOCK_SIZE
        cdef Py_ssize_t size = (state.dim + 1) * state.record_size
        state.mutable_size = (
            pad_size(size + k) + has_projection * state.expert_count * state.model_size
        )
        if is_temporary:
            state.records = self.allocate_small_pages(state.mutable_size)
        else:
            state.records = self.allocate("records", state.mutable_size)
        state.initial_intercept = state.records + size
        state.projected = state.records + pad_size(size + k)
        state.updates = <ScoreUpdate*>self.allocate(
            "updates", k * sizeof(ScoreUpdate) // sizeof(double)
        )
        self.touched_columns = np.empty(state.dim, np.int64)
        state.touched_columns = <int64_t*>cnp.PyArray_DATA(self.touched_columns)
        get_record(state, state.dim)[UNIT] = 1.0
        get_record(state, state.dim)[VALUE_COUNT] = MAX_VALUE_COUNT

    cdef set_centers(self, columns, centers):
        cdef Entries* entries = &self.state.entries
        cdef Py_ssize_t slot
        self.permanent_columns = np.append(columns, self.state.dim).astype(np.int64)
        entries.permanent_columns = <int64_t*>cnp.PyArray_DATA(self.permanent_columns)
        entries.permanent_count = len(self.permanent_columns)
        entries.centers = self.allocate("centers", len(columns))
        self.get_array("centers")[...] = centers
        for slot in range(entries.permanent_count):
            get_record(&self.state, entries.permanent_columns[slot])[SLOT] = slot + 1

    cdef double read_coefficient(self, Py_ssize_t j, Py_ssize_t c) noexcept nogil:
        cdef Filter* state = &self.state
        cdef double[EXPERT_COUNT] estimates
        cdef const double* displacements = get_block(state, j, c) + EXPERTS
        if not state.covariance:
            estimate_column(state, j, c, estimates)
            displacements = estimates
        cdef double unit = get_unit(state, j), bound
        cdef double initial = get_initial_coefficient(state, j, c)
        cdef double displacement = mix_experts(state, displacements)
        cdef const Bounds* bounds = state.bounds
        cdef Py_ssize_t side, index
        if bounds and j < state.dim:  # Converting a bound's unit back would round it.
            index = bounds.mask & get_model_index(state, j, c)
            for side in range(2):
                bound = bounds.upper[index] if side else bounds.lower[index]
                if displacement == bound / unit - initial:
                    return bound
        return unit * (initial + displacement)

    cdef void write_columns(
        self, Py_ssize_t start, Py_ssize_t stop, bint averaged
    ) noexcept nogil:
        cdef Filter* state = &self.state
        cdef Py_ssize_t index, j, c
        cdef bint is_sparse_read = (
            stop - start == state.dim and not self.has_untouched_coefficients
        )
        if is_sparse_read:
            stop = count_touched_columns(state)
        for index in range(start, stop):
            j = get_touched_column(state, index) if is_sparse_read else index
            for c in range(state.n_scores if j < state.dim else 0):
                self.model.start[get_model_index(state, j, c)] = (
                    self.read_coefficient(j, c)
                )

    cdef void write_intercept(self, bint averaged) noexcept nogil:
        cdef Entries* entries = &self.state.entries
        cdef Py_ssize_t c, slot
        cdef double intercept
        for c in range(self.state.n_scores):
            intercept = self.read_coefficient(self.state.dim, c)
            for slot in range(entries.permanent_count - 1):
                if entries.centers[slot]:
                    intercept -= entries.centers[slot] * self.read_coefficient(
                        entries.permanent_columns[slot], c
                    )
            self.intercept.start[c] = intercept

    cdef get_projected_view(self):
        cdef Filter* state = &self.state
        cdef Py_ssize_t count = state.expert_count
        flat = borrow_array(self, state.projected, (count * state.model_size,))
        return flat.reshape(count, state.n_scores, -1)[:, :, :state.dim]

    @property
    def loss_scale(self):
        return compute_loss_scale(&self.state)

    @property
    def initial_coefficients(self):
        if not self.state.initial_coefficients:
            return None
        return self.layout.view(self.get_array("initial"))

    def get_centers(self):
        """Return the centred columns and their centres."""
        centers = self.get_array("centers")
        return self.permanent_columns[:len(centers)], centers

    def get_touched_columns(self):
        """Return the centred columns, the intercept's, and the others with a unit."""
        touched = self.touched_columns[:self.state.touched_count]
        return np.concatenate([self.permanent_columns, touched])

    def set_touched_columns(self, columns):
        """Register the columns with a unit, which must be distinct and in range."""
        columns = np.asarray(columns)
        columns = columns[~np.isin(columns, self.permanent_columns)]
        self.touched_columns[:len(columns)] = columns
        self.state.touched_count = len(columns)

    def get_column_views(self):
        """Return writable views whose first axis is the columns and the intercept."""
        cdef Filter* state = &self.state
        cdef Py_ssize_t size = state.dim + 1
        records = borrow_array(self, state.records, (size, state.record_size))
        blocks = records[:, HEADER_SIZE:].reshape(size, -1, BLOCK_SIZE)
        self.is_model_current = False
        return {
            "unit": records[:, UNIT],
            "value_count": records[:, VALUE_COUNT],
            "precision": blocks[:, :, PRECISION],
            "experts": blocks[:, :, EXPERTS:EXPERTS + state.expert_count],
        }

    def get_state_views(self):
        cdef Filter* state = &self.state
        cdef Py_ssize_t index, j, c, k = state.n_scores, size = state.dim + 1
        views = super().get_state_views()
        for index, name in enumerate(STATISTIC_NAMES):
            views[name] = borrow_array(self, <double*>&state.statistics + index)
        views["initial_intercept"] = borrow_array(self, state.initial_intercept, (k,))
        views["expert_weights"] = borrow_array(
            self, state.expert_weights, (state.expert_count,)
        )
        if state.covariance:
            for c in range(k):
                for j in range(size):
                    read_covariance_row(state, j, c, get_covariance_row(state, j, c))
            covariance = self.get_array("covariance").reshape(k, state.width, -1)
            views["covariance"] = covariance[:, :size, :size]
            views["applied_l2"] = self.get_array("applied_l2").reshape(k, -1)[:, :size]
        if state.projection:
            views["projected"] = self.get_projected_view()
        return views

    def is_state_valid(self):
        cdef FilterStatistics* statistics = &self.state.statistics
        cdef Py_ssize_t index
        for index in range(STATISTIC_NAMES.index("mean_sensitivity")):
            if (<double*>statistics)[index] < 0.0:
                return False
        return super().is_state_valid() and statistics.row_weight > 0.0

    def apply_state(self, bint has_data_precisions):
        """Take account of writes to the views.

        With `has_data_precisions`, "precision" holds the data's, also if the covariance
        is full, and the covariance is built from it.
        """
        self.state.statistics.steps = min(self.state.statistics.steps, MAX_STORED_COUNT)
        if has_data_precisions:
            initialize_covariance(&self.state)
        update_prior(&self.state)
        self.is_model_current = False
