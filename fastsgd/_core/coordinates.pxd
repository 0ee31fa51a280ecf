"""The interface between coordinate descent and its kernels.

The model's Hessian H is over the candidate coefficients, with the intercepts
eliminated. For the step d so far, a `product` vector gives any entry of H·d. With a
Gram matrix it is H·d itself. With columns of X it is S·X·d for S = √(W/ΣW) and the row
weights W, and the mean of X·d under W follows at `HessianView.mean_index`. Its value at
d = 0 stands for the change in the gradient that eliminating the intercepts causes.
"""

from fastsgd._core.operations cimport Block, HessianOperation


cdef enum ColumnStorage:
    GRAM_COLUMNS  # float64
    DENSE_COLUMNS  # float32
    SPARSE_COLUMNS  # float32, with row indices


cdef enum:
    # Columns of X are padded with zeros to multiples of these.
    SPARSE_UNROLL = 4
    DENSE_UNROLL = 32
    GROUP_SCRATCH_ROWS = 6
    # Entries that are read between two checks for signals: about 20 ms.
    MAX_UNINTERRUPTED_ENTRIES = 20000000


cdef struct Column:
    void* values  # Padded; NULL until the column is copied.
    int* rows
    Py_ssize_t size
    # A column of X is stored times S and over `scale`, to fit the range of float32.
    double scale
    double mean  # under W; 0 without an intercept
    double curvature  # The diagonal entry of H.


cdef struct HessianView:
    ColumnStorage storage
    Py_ssize_t product_size  # Padded.
    # For columns of X:
    Py_ssize_t mean_index
    const double* row_scales  # S
    double weight_sum
    bint has_intercept


cdef struct Coordinate:
    Column* column
    double gradient  # of the model at d = 0, with the penalty's linear term
    double lower, upper


# Consecutive coordinates x with the penalty quadratic·‖x‖²/2 + threshold·‖x‖.
cdef struct CoordinateBlock:
    Py_ssize_t start, size
    double quadratic, threshold
    double* metric  # For a group; see passes/group_metric.pxi.
    bint is_metric_checked, has_eigenvectors


cdef struct SweepStatistics:
    double gain  # A lower bound on the model's decrease.
    double max_gain  # of one block
    # The blocks' KKT violations, before their updates.
    double max_relative_violation  # over the threshold
    double quadratic_gap  # Σ violation² / (2·quadratic)
    double norm_penalty  # Σ threshold·‖x‖ over the blocks that moved
    Py_ssize_t entry_count


# Updates the blocks order[position:stop], and moves those to keep to order[kept_stop:].
cdef struct Sweep:
    HessianView hessian
    const Coordinate* coordinates
    CoordinateBlock* blocks
    double* x
    double* product
    Py_ssize_t* order
    Py_ssize_t position, stop, kept_stop
    # A fixed block is kept if a violation as large as its slack would gain less.
    double shrinking_gain
    double metric_factor  # on the groups' metrics
    double* scratch  # GROUP_SCRATCH_ROWS padded rows of the largest group
    double* zero_product  # Scratch that is 0 between uses.
    Py_ssize_t entry_limit  # The kernel returns early at this `entry_count`.
    SweepStatistics statistics


# Copies a block's entries in the columns `selected`.
cdef struct ColumnCopy:
    Block block
    const double* shift
    Column* columns  # One for each column of X.
    const Py_ssize_t* selected
    Py_ssize_t selected_count
    int* missing_counts  # For sparse X, the entries that each column still lacks.


cdef struct CoordinateKernels:
    void (*run_sweep)(Sweep*) noexcept nogil
    void (*add_column)(
        const HessianView*, const Coordinate*, double, double*
    ) noexcept nogil
    void (*rescale_column)(const HessianView*, Column*, const double*) noexcept nogil
    void (*multiply_elements)(
        double*, const double*, const double*, Py_ssize_t
    ) noexcept nogil
    void (*copy_columns)(ColumnCopy*) noexcept nogil
    void (*write_row_weights)(
        const HessianOperation*, const Block*, double*
    ) noexcept nogil


cdef inline double floor_curvature(double centered, double uncentered) noexcept nogil:
    """Keep a curvature above its rounding error, and steps and their squares finite."""
    cdef double centering_error = 1e-12, underflow_limit = 1e-290, placeholder = 1e-100
    cdef double curvature = max(centered, centering_error * uncentered)
    return curvature if curvature > underflow_limit else placeholder
