"""The kernels of full data passes and dense linear algebra, for one instruction set."""

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport INFINITY, floor, isfinite, log as scalar_log, sqrt
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from fastsgd._core.arrays cimport (
    add_multiple,
    clamp,
    compute_dot,
    compute_penalty,
    generate_start_entry,
)
from fastsgd._core.coordinates cimport (
    DENSE_COLUMNS,
    GRAM_COLUMNS,
    GROUP_SCRATCH_ROWS,
    SPARSE_COLUMNS,
    SPARSE_UNROLL,
    Column,
    ColumnCopy,
    Coordinate,
    CoordinateBlock,
    CoordinateKernels,
    HessianView,
    Sweep,
    SweepStatistics,
    floor_curvature,
)
from fastsgd._core.data cimport (
    Dataset,
    DatasetView,
    Matrix,
    MatrixView,
    get_relative_weight,
    load_relative_weights,
)
from fastsgd._core.extended cimport (
    Extended,
    ExtendedArray,
    add_extended,
    add_to_element,
    add_to_elements,
    advance_array,
    extend_scalar,
    load_extended,
    multiply_exactly,
    multiply_extended,
    round_scalar,
    scale_extended,
    set_element,
    subtract_extended,
    sum_lanes,
)
from fastsgd._core.layout cimport Buffer, Layout
from fastsgd._core.loss cimport (
    Loss,
    LossKind,
    TargetRange,
    clip_targets,
    compute_boundary_distance,
    compute_derivative,
    compute_dual_step,
    compute_loss,
    compute_loss_gap,
    compute_residual,
    compute_smoothed_derivative,
    get_dual_domain,
    project_dual,
)
from fastsgd._core.multiclass cimport (
    compute_multiclass_loss,
    compute_row_derivatives,
    compute_softmax_loss,
    compute_softmax_terms,
    get_label,
)
from fastsgd._core.operations cimport (
    ADVERSE_SQUARES,
    CHI_SQUARE,
    COLUMN_MOMENTS,
    CORRECTED,
    CURVED_ROWS,
    DERIVATIVE,
    DIRECTION,
    DIRECTIONAL_CURVATURE,
    DIRECTIONAL_DERIVATIVE,
    DUAL_POSITIVE,
    DUAL_SQUARE,
    EXTENDED_GRAM,
    EXTENDED_WEIGHTS,
    HAS_THRESHOLDS,
    INCREASING,
    DECREASING,
    FAVOURABLE_COUNT,
    FAVOURABLE_SQUARES,
    GRADIENT_BATCH,
    HAS_MINIMUM,
    HESSIAN,
    HESSIAN_DIAGONAL,
    HESSIAN_PRODUCT,
    IMPORTANCE,
    LINE_SEARCH,
    LOG_TERM_SIZES,
    LOSS,
    LOSS_GAP,
    MAX_SCORE,
    MEAN_WEIGHT,
    RISK,
    ROW_NORMS,
    SAMPLED_ROWS,
    SCALAR_COUNT,
    SCORE_COUNT,
    SENSITIVITY,
    SIGN_COUNTS,
    SMOOTHING_TERM,
    STORED,
    TERM_SIZE,
    AnyOperation,
    AscentTask,
    Block,
    DirectionOperation,
    DualScaling,
    ExtendedGramOperation,
    ExtendedWeightOperation,
    GradientBatchOperation,
    HessianOperation,
    HessianProductOperation,
    KernelTable,
    LineSearchOperation,
    MaxScoreOperation,
    Operation,
    OperationKind,
    RiskOperation,
    RowNormOperation,
    Smoothing,
)
from fastsgd._core.rows cimport (
    CACHE_LINE,
    Csr32F32,
    Csr64F64,
    Dense,
    DenseF32,
    DenseF64,
    Row,
    Sparse,
    add_row,
    compute_row_products,
    compute_squared_norm,
    get_entry,
    get_last_chunk_start,
    get_row,
    get_row_start,
    load_chunk,
    load_shifted_chunk,
    prefetch_ahead,
    prefetch_indptr,
    prefetch_row,
)
from fastsgd._core.sampling cimport SamplerState, draw_index, peek_index
from fastsgd._core.sets cimport HAS_L1, Bounds, minimize_separable
from fastsgd._core.sources cimport (
    OVERFLOWED,
    PENDING,
    READY,
    GradientStatus,
    Point,
    Source,
)
from fastsgd._core.vector cimport (
    LANES,
    MAX_LANES,
    count_lanes,
    exp,
    gather,
    get_lane,
    get_lane_indices,
    keep_in_register,
    lane_offsets,
    load,
    load_floats,
    log,
    log1p,
    madd,
    madd_scalar,
    make_offsets,
    pad_size,
    positive_part,
    prefetch,
    reduce_four_sums,
    reduce_sum,
    select_less,
    splat,
    store,
    store_floats,
    vec,
    vec_abs,
    vec_max,
    vec_min,
    vec_sqrt,
)

include "passes/checks.pxi"
include "passes/columns.pxi"
include "passes/matrix_products.pxi"
include "passes/tiles.pxi"
include "passes/extended_products.pxi"
include "passes/risk.pxi"
include "passes/linear_algebra.pxi"
include "passes/gram.pxi"
include "passes/row_terms.pxi"
include "passes/softmax_terms.pxi"
include "passes/hessian_weights.pxi"
include "passes/extended_gram.pxi"
include "passes/directions.pxi"
include "passes/gradient_batch.pxi"
include "passes/operations.pxi"
include "passes/ascent_loop.pxi"
include "passes/column_copy.pxi"
include "passes/column_products.pxi"
include "passes/group_metric.pxi"
include "passes/coordinate_sweep.pxi"


ctypedef fused Task:
    StructureCheck
    NormScan
    ColumnScan
    SignScan
    RiskPass
    GramPass
    ExtendedGramPass
    RowNormScan
    BatchTile
    AscentTask
    ColumnCopy
    Block


cdef int run_task(Task* task, Row* row_type) noexcept nogil:
    cdef int status = VALID
    if Task is StructureCheck:
        if Row in Sparse:
            status = check_rows(task, row_type)
    elif Task is NormScan:
        scan_norms(task, row_type)
    elif Task is ColumnScan:
        scan_columns(task, row_type)
    elif Task is SignScan:
        count_signs(task, row_type)
    elif Task is GramPass:
        run_gram_pass(task, row_type)
    elif Task is ExtendedGramPass:
        run_extended_gram_pass(task, row_type)
    elif Task is RowNormScan:
        write_row_norms(task, row_type)
    elif Task is BatchTile:
        score_batch_tile(task, row_type)
    elif Task is AscentTask:
        select_ascent_loop(task, row_type)
    elif Task is ColumnCopy:
        write_columns(task, row_type)
    elif Task is Block:
        touch_pages(task, row_type)
    elif task.data_view.n_scores == 1:
        run_risk_pass(task, row_type, 1)
    else:
        run_risk_pass(task, row_type, max(2, task.data_view.n_scores))
    return status


include "dispatch.pxi"

cdef KernelTable table = KernelTable(
    evaluate_block,
    get_scratch_size,
    get_panel_size,
    run_ascent,
    read_pages,
    add_multiple,
    compute_dot,
    factorize,
    solve_factorized,
    add_extended_multiple,
    compute_extended_dot,
    &coordinate_kernels,
)
KERNEL_TABLE = PyCapsule_New(&table, "KernelTable", NULL)
