"""The interface between the solvers and the kernels: operations, and a function table.

An operation is a map-reduce over blocks of rows. Its struct holds the arguments, and
the enum after it names the scalar results, which precede any array in `sums`. Sums use
the normalised weights p = s / Σs. Per-row arrays are padded, with k numbers per row.
"""

from fastsgd._core.data cimport DatasetView
from fastsgd._core.extended cimport ExtendedArray
from fastsgd._core.loss cimport Loss, TargetRange
from fastsgd._core.sampling cimport SamplerState
from fastsgd._core.sets cimport Bounds
from fastsgd._core.sources cimport Point


cdef enum OperationKind:
    RISK
    LINE_SEARCH
    COLUMN_MOMENTS
    SIGN_COUNTS
    ROW_NORMS
    HESSIAN
    HESSIAN_DIAGONAL
    HESSIAN_PRODUCT
    EXTENDED_WEIGHTS
    EXTENDED_GRAM
    DIRECTION
    MAX_SCORE
    GRADIENT_BATCH


cdef enum:
    SCALAR_COUNT = 8  # Entries of `sums` that are reserved for scalar results.


# The first member of every operation, and the whole of those without arguments.
cdef struct Operation:
    OperationKind kind
    Loss loss
    TargetRange target_range
    const double* shift  # Subtracted from each row, unless NULL.
    Py_ssize_t coefficient_count
    bint is_extended  # Whether products use double-double arithmetic.
    double* sums
    Py_ssize_t sum_count  # Padded.
    bint has_low_parts  # Whether the second half of `sums` extends the first.


# The augmented Lagrangian of a piecewise loss; none if `parameter` is 0.
cdef struct Smoothing:
    const double* multipliers
    double parameter


cdef enum DualSource:
    DERIVATIVE  # u is the derivative of the smoothed loss.
    CORRECTED  # That, plus the Hessian weight times the row's product with `point`.
    STORED  # u is `duals`, after `DualScaling`.


# For softmax, `positive` scales the probabilities, and `class_correction` is added.
cdef struct DualScaling:
    double positive, negative
    const double* class_correction
    double factor  # on all u, afterwards


# The loss, the dual variables u, and optionally the gradient Σ p·u·x.
cdef struct RiskOperation:
    Operation header
    Point point  # Without coefficients, every product is the intercept.
    Point point_low  # The low parts of a double-double `point`, or NULL.
    bint needs_gradient, needs_loss
    const double* scores  # If NULL, the products with `point`.
    double* scores_out
    Smoothing smoothing
    DualSource dual_source
    double* duals  # An output, unless STORED.
    # For CORRECTED:
    const double* hessian_weights
    const double* base_duals  # If given, they replace the derivatives.
    const double* row_norms
    # For STORED:
    DualScaling scaling
    double* projection_weights  # Receives p·max(|u|, min(radius, the domain's))².
    double radius

cdef enum:
    LOSS
    LOSS_GAP  # Σ p·(ℓ(z) + ℓ*(u) - u·z)
    SMOOTHING_TERM  # Σ p·parameter·(u - multiplier)²/2
    DUAL_SQUARE  # Σ p·u²
    DUAL_POSITIVE  # Σ p·max(u, 0)
    TERM_SIZE  # Σ p·|u·z|, which the other sums' rounding errors scale with
    SENSITIVITY  # Σ (row norm·(Hessian weight / u's distance to its boundary)²)²
    CHI_SQUARE  # Σ p·u²/ℓ'', if u is the derivative of a scalar loss; otherwise 0


# Derivatives of the smoothed loss in t, at the scores + t·(trial_scores - scores).
cdef struct LineSearchOperation:
    Operation header
    const double* scores
    const double* trial_scores
    bint is_difference  # Whether `trial_scores` holds the difference itself.
    double step_length
    Smoothing smoothing
    double* scores_out  # If given, it receives the scores at t, and nothing is summed.

cdef enum:
    DIRECTIONAL_DERIVATIVE
    DIRECTIONAL_CURVATURE


# Each row's squared norm, after its columns are scaled.
cdef struct RowNormOperation:
    Operation header
    const double* inverse_mean_squares
    double* row_norms


# Writes `weights`, and sums Gram matrices (HESSIAN) or column moments
# (HESSIAN_DIAGONAL) with them. Given `row_norms`, HESSIAN samples about `sample_size`
# of all rows.
cdef struct HessianOperation:
    Operation header
    const double* scores
    Smoothing smoothing
    double* weights
    bint has_unit_weights
    bint uses_traces  # Whether a row has one weight: the trace of its softmax Hessian.
    const double* row_norms
    double sample_size, last_importance, sequence_start

cdef enum:
    CURVED_ROWS  # Rows with a Hessian weight above 0.
    SAMPLED_ROWS
    MEAN_WEIGHT
    IMPORTANCE  # Σ p·weight·row norm


cdef struct HessianProductOperation:
    Operation header
    Point vector
    const double* weights
    double damping  # Added to every weight.


# Writes the damped Hessian weights of Newton's method in double-double arithmetic.
cdef struct ExtendedWeightOperation:
    Operation header
    const double* scores
    Smoothing smoothing
    const double* base_duals  # A row whose u is on its boundary gets only damping.
    double damping
    double* weights


# Gram matrices over some columns and then a column of ones, in double-double
# arithmetic.
cdef struct ExtendedGramOperation:
    Operation header
    const double* weights
    const double* positions  # Each column's index in the Gram matrix, or -1.
    Py_ssize_t column_count


# How a direction moves each score, relative to the size of the terms of that product.
cdef struct DirectionOperation:
    Operation header
    Point direction
    const double* weights  # If given, scores with a weight of 0 are skipped.
    bint is_one_sided  # Whether a movement that lowers the loss is favourable.
    double min_term_size
    # If given, `duals` receives `base_duals`, with 0 for the separated scores.
    const double* base_duals
    double* duals

cdef enum:
    ADVERSE_SQUARES
    FAVOURABLE_SQUARES
    FAVOURABLE_COUNT
    LOG_TERM_SIZES
    SCORE_COUNT


# max(0, sign·(score - reference)) over the rows. It must be alone in its data pass.
cdef struct MaxScoreOperation:
    Operation header
    const double* scores
    double reference, sign


# The gradient of a scalar loss at each point, in the layout of `point_count` classes.
# The coefficients are by feature, and 0 outside `columns`. The targets are not clipped.
cdef struct GradientBatchOperation:
    Operation header
    Point points
    Py_ssize_t point_count, column_count
    const long long* columns


cdef union AnyOperation:
    Operation header
    RiskOperation risk
    LineSearchOperation line_search
    RowNormOperation row_norms
    HessianOperation hessian
    HessianProductOperation product
    ExtendedWeightOperation extended_weights
    ExtendedGramOperation extended_gram
    DirectionOperation direction
    MaxScoreOperation max_score
    GradientBatchOperation batch


# For a scalar loss, SIGN_COUNTS groups rows by whether their loss is monotonic in the
# score. For softmax, it groups them by label.
cdef enum:
    DECREASING
    INCREASING
    HAS_MINIMUM
    SCALAR_GROUP_COUNT


cdef struct Block:
    const DatasetView* data_view
    Py_ssize_t start, stop
    double* scratch


# Part of an epoch of dual coordinate ascent.
cdef enum:
    HAS_THRESHOLDS = 4  # A step flag, beside those of sets.pxd.


cdef struct AscentTask:
    DatasetView data_view
    Loss loss
    TargetRange target_range
    const double* shift
    SamplerState* sampler
    Py_ssize_t step_count, typical_row_size
    Py_ssize_t coefficient_count  # The intercepts follow the coefficients.
    double* prox_input
    const double* inverse_metric
    double threshold
    const double* thresholds  # One per coefficient, if `step_flags` has HAS_THRESHOLDS.
    Bounds bounds
    int step_flags
    double* duals
    unsigned char* unchanged_counts  # Visits since each row's u last changed.
    double* scratch
    double typical_hessian_weight
    double dual_increase  # An estimate, summed over the steps.
    double dual_residual  # What full steps would have gained.


# Each instruction set's `passes` module exports one. passes/ documents the functions.
cdef struct KernelTable:
    void (*evaluate_block)(const Operation*, const Block*, double*) noexcept nogil
    Py_ssize_t (*get_scratch_size)(Py_ssize_t) noexcept nogil
    Py_ssize_t (*get_panel_size)(Py_ssize_t) noexcept nogil
    void (*run_ascent)(AscentTask*) noexcept nogil
    void (*read_pages)(const Block*) noexcept nogil
    void (*add_multiple)(
        double*, double, const double*, Py_ssize_t, Py_ssize_t
    ) noexcept nogil
    double (*compute_dot)(const double*, const double*, Py_ssize_t) noexcept nogil
    bint (*factorize)(
        double*, Py_ssize_t, double, bint, double*, double*
    ) noexcept nogil
    void (*solve_factorized)(
        const double*, Py_ssize_t, const double*, double*
    ) noexcept nogil
    void (*add_extended_multiple)(
        ExtendedArray, double, double, ExtendedArray, Py_ssize_t, Py_ssize_t
    ) noexcept nogil
    void (*compute_extended_dot)(
        ExtendedArray, ExtendedArray, Py_ssize_t, Py_ssize_t, double*
    ) noexcept nogil
    const void* coordinate_kernels  # The `CoordinateKernels` of coordinates.pxd.
