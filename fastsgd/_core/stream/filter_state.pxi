# The state of the filter that filter.pxi describes, and its prior.
#
# The filter works on normalized values (x - center)·unit, where unit is the inverse of
# the column's largest magnitude. The intercept is column `dim`, and its value is 1.

cdef enum:
    EXPERT_COUNT = 4  # One AVX2 vector. Unused experts have weight 0.


# A column's record holds these fields, then one block per score.
cdef enum:
    UNIT  # 0 before the column's first value
    VALUE_COUNT
    SLOT  # 1 + the column's index among the permanent entries, or 0
    HEADER_SIZE


# With a diagonal covariance, a block holds the data's precision and each expert's
# linear term. With a full one, it holds the prior precision that the covariance
# includes, and each expert's displacement from the initial point.
cdef enum:
    PRECISION
    EXPERTS
    BLOCK_SIZE = 1 + EXPERT_COUNT


# The Student t prior's degrees of freedom. Its tails let a few rows establish a large
# effect, and its centre shrinks noise.
cdef double PRIOR_DEGREES = 4.0
# A full covariance reweights the prior until it converges. With heavy tails, nearly
# separable classes would then inflate the coefficients, and so the cost of an error.
cdef double MARGIN_PRIOR_DEGREES = 32.0
cdef double INTERCEPT_PRECISION = 0.25  # The curvature of one row of log_loss.
# In rows. It bounds the covariance along collinear columns if there is no noise, and
# must be small: a heavy-tailed column's normalized coefficient can reach 10⁵.
cdef double MIN_PRIOR_PRECISION = 1e-10
# Penalties in normalized units are clipped to this, so that their products are finite.
cdef double MAX_PENALTY = 1e100
cdef double MIN_NORMAL = 1e-300  # The inverse of a smaller number may overflow.


cdef enum TargetKind:
    REAL_TARGETS
    COUNT_TARGETS
    POSITIVE_TARGETS
    BINARY_TARGETS
    CLASS_TARGETS


# Every field is a double, and is stored under its name.
cdef struct FilterStatistics:
    double steps
    double row_weight  # It grows, which discounts all earlier rows in constant time.
    double penalty_weight  # The total weight of the rows, which multiplies l1 and l2.
    double inherited_weight  # The part of it for which the initial point is optimal.
    double inherited_precision  # Of those rows, for a column that is always 1.
    double prior_precision, hypergradient_norm
    double synchronized_prior  # `base_prior` when the whole covariance last took it.
    double residual_scale, derivative_scale, curvature_scale
    double cusum, change_step
    double awaits_first_event
    double total_curvature, pending_correction
    double mean_sensitivity  # Last, as the only one that can be negative.


# The posterior of LANES coefficients, by expert.
cdef struct Estimates:
    vec[EXPERT_COUNT] displacement, variance
    vec prior


# The row's non-zero entries after centring. The permanent ones come first: the centred
# columns, or all columns with a full covariance, and then the intercept. Zeros in the
# intercept's column pad them to whole vectors.
cdef struct Entries:
    Py_ssize_t size, capacity, permanent_count
    bint has_uncounted_value
    const int64_t* permanent_columns
    const double* centers
    void* memory
    int64_t* columns
    double* raw_values
    double* values
    Estimates* estimates  # Per score and vector of entries.
    # The first index of each vector in which a column may need another unit.
    int64_t* flagged_starts
    Py_ssize_t flagged_count


# What one row does to one score, by expert.
cdef struct ScoreUpdate:
    double[EXPERT_COUNT] score, variance, argument, derivative
    double curvature
    double explicit_derivative  # The first expert's ℓ' before the step.
    double prior_sensitivity  # -∂score / ∂ln(prior_precision)


cdef struct Filter:
    Loss loss
    TargetKind target_kind
    Py_ssize_t dim, n_scores, record_size, expert_count
    Py_ssize_t column_stride, score_stride  # of arrays in the model's layout
    bint fit_intercept, weighs_by_step, corrects_curvature
    double l2, l1, weight_growth
    const Bounds* bounds  # or NULL
    const double* initial_coefficients  # or NULL, for zeros
    double* initial_intercept  # The score at the centres.
    double* records
    int64_t* touched_columns
    Py_ssize_t touched_count
    FilterStatistics statistics
    double[EXPERT_COUNT] gains, inverse_gains, expert_weights, initial_expert_weights
    Entries entries
    ScoreUpdate* updates
    # Derived from `statistics` by `update_prior`.
    double prior_unit, base_prior, inverse_deviation, tail_factor
    # Only with a full covariance; each is per score, with rows of `width` doubles.
    Py_ssize_t width
    double* covariance
    double* applied_l2
    double* directions  # covariance · values
    # Only with a set other than a box.
    void* projection  # A borrowed `Projection`.
    Py_ssize_t model_size
    double* projected  # Each expert's coefficients.
    double* inverse_metric  # Followed by one expert's unconstrained coefficients.
    # `records`, `initial_intercept` and `projected` are adjacent, for one copy.
    Py_ssize_t mutable_size
    double* backup


cdef inline double* get_record(const Filter* state, Py_ssize_t j) noexcept nogil:
    return state.records + j * state.record_size


cdef inline double* get_block(
    const Filter* state, Py_ssize_t j, Py_ssize_t c
) noexcept nogil:
    return get_record(state, j) + HEADER_SIZE + c * BLOCK_SIZE


cdef inline double get_unit(const Filter* state, Py_ssize_t j) noexcept nogil:
    cdef double unit = get_record(state, j)[UNIT]
    return unit if unit else 1.0


cdef inline bint is_inherited_only(const Filter* state, Py_ssize_t j) noexcept nogil:
    """Tell whether a column has an inherited precision, but no unit to express it in.

    Its coefficient stays fixed, or the penalties alone would move it.
    """
    return not get_record(state, j)[UNIT] and state.statistics.inherited_precision > 0.0


cdef inline Py_ssize_t get_model_index(
    const Filter* state, Py_ssize_t j, Py_ssize_t c
) noexcept nogil:
    return j * state.column_stride + c * state.score_stride


cdef inline double get_initial_coefficient(
    const Filter* state, Py_ssize_t j, Py_ssize_t c
) noexcept nogil:
    """Return the prior mean, in normalized units."""
    if j == state.dim:
        return state.initial_intercept[c]
    if not state.initial_coefficients:
        return 0.0
    return state.initial_coefficients[get_model_index(state, j, c)] / get_unit(state, j)


cdef inline vec normalize_penalty(double penalty, vec unit, vec factor) noexcept nogil:
    """Convert l1 with a `factor` of 1, or l2 with `unit` as the factor."""
    return vec_min(splat(MAX_PENALTY), splat(penalty) * unit * factor)


cdef inline double mix_experts(
    const Filter* state, const double* values
) noexcept nogil:
    """Return the weighted mean, which is exact if the experts agree."""
    cdef Py_ssize_t e
    cdef double difference = 0.0
    for e in range(1, EXPERT_COUNT):
        if e < state.expert_count:
            difference += state.expert_weights[e] * (values[e] - values[0])
    return values[0] + difference


cdef void update_prior(Filter* state) noexcept nogil:
    """Derive the prior from the dispersion: the mean ℓ'² over the mean ℓ''."""
    cdef FilterStatistics* statistics = &state.statistics
    cdef double deviation = 1.0, precision = statistics.prior_precision
    cdef double degrees = PRIOR_DEGREES
    state.prior_unit = statistics.row_weight
    if state.loss.uses_margin and state.covariance:
        degrees = MARGIN_PRIOR_DEGREES
    elif state.target_kind == REAL_TARGETS:
        deviation = statistics.derivative_scale
    elif state.target_kind < BINARY_TARGETS and statistics.curvature_scale > 0.0:
        deviation = statistics.derivative_scale / sqrt(statistics.curvature_scale)
        precision *= deviation * deviation
        state.prior_unit *= deviation * deviation
    state.prior_unit = max(state.prior_unit, MIN_NORMAL)
    state.base_prior = state.prior_unit * statistics.prior_precision
    state.inverse_deviation = 1.0 / deviation if deviation > MIN_NORMAL else 0.0
    state.tail_factor = state.inverse_deviation * sqrt(precision / degrees)


cdef inline double get_base_prior(const Filter* state, Py_ssize_t j) noexcept nogil:
    return state.base_prior if j < state.dim else INTERCEPT_PRECISION * state.prior_unit


cdef inline vec compute_prior(
    const Filter* state, vec base_prior, vec displacement
) noexcept nogil:
    """Return the precision of the Gaussian that approximates the prior at a point."""
    cdef vec deviation = displacement * splat(state.tail_factor)
    return vec_max(
        base_prior / madd(deviation, deviation, splat(1.0)),
        splat(MIN_PRIOR_PRECISION * state.prior_unit),
    )
