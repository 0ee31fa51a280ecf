"""The SGD, coordinate descent and stream loops, compiled per instruction set.

In the included files, k is the number of scores per row, c a score's index, i a row's
and j a column's. Inline functions take k and the step flags as arguments, so that a
caller that passes constants gets a specialised copy.
"""

from mmap import ACCESS_COPY, mmap

import numpy as np

cimport numpy as cnp
from libc.float cimport DBL_MAX
from libc.math cimport INFINITY, copysign, fabs, floor, sqrt
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from fastsgd._core cimport data, sources
from fastsgd._core.arrays cimport clamp, compute_dot
from fastsgd._core.data cimport (
    Dataset,
    DatasetView,
    Matrix,
    MatrixView,
    get_relative_weight,
    load_relative_weights,
)
from fastsgd._core.layout cimport Buffer, Layout, borrow_array
from fastsgd._core.loss cimport (
    Loss,
    LossKind,
    compute_derivative,
    compute_loss,
    compute_smoothed_derivative,
    convert_loss,
    has_linear_region,
    make_loss,
)
from fastsgd._core.multiclass cimport (
    compute_row_derivatives,
    compute_softmax_loss,
    get_label,
)
from fastsgd._core.rows cimport (
    CACHE_LINE,
    PREFETCH_BYTES,
    Csr32F32,
    Csr32F64,
    Csr64F32,
    Csr64F64,
    Dense,
    DenseF32,
    DenseF64,
    Row,
    Sparse,
    add_row,
    compute_row_products,
    compute_squared_norm,
    get_last_chunk_start,
    get_row,
    get_row_start,
    load_chunk,
    prefetch_indptr,
    prefetch_row,
)
from fastsgd._core.sampling cimport (
    LOOKAHEAD,
    Sampler,
    SamplerState,
    draw_index,
    peek_index,
)
from fastsgd._core.sets cimport (
    HAS_BOX,
    HAS_L1,
    Bounds,
    Bracket,
    apply_prox,
    load_inverse_metric,
    project_l1_ball,
    project_simplex,
    update_bracket,
)
from fastsgd._core.sources cimport Point, Source
from fastsgd._core.time_slice cimport TimeSlice, is_before_deadline, start_time_slice
from fastsgd._core.vector cimport (
    LANES,
    MAX_LANES,
    any_less,
    clip,
    count_lanes,
    exp,
    gather,
    get_lane,
    get_lane_indices,
    lane_offsets,
    load,
    load_indices,
    log,
    madd,
    make_offsets,
    multiply_by_sign,
    pad_size,
    positive_part,
    prefetch,
    reduce_four_sums,
    reduce_sum,
    madd_scalar,
    scatter_add,
    select_less,
    soft_threshold,
    splat,
    store,
    vec,
    vec_abs,
    vec_max,
    vec_min,
    vec_sqrt,
)

cnp.import_array()

include "schedule.pxi"
include "iterate/state.pxi"
include "iterate/eager.pxi"
include "iterate/lazy.pxi"
include "iterate/selective.pxi"
include "iterate/projection.pxi"
include "iterate/steps.pxi"
include "iterate/iterate.pxi"
include "iterate/serialization.pxi"
include "row_loop.pxi"
include "column_loop.pxi"
include "gradient_loop.pxi"
include "stream/filter_state.pxi"
include "stream/implicit_step.pxi"
include "stream/diagonal_filter.pxi"
include "stream/full_filter.pxi"
include "stream/normalization.pxi"
include "stream/intercept_correction.pxi"
include "stream/filter.pxi"
include "stream/scheduled.pxi"
include "stream/loop.pxi"
include "stream/single_row.pxi"
include "stream/learner.pxi"
include "stream/scheduled_learner.pxi"
include "stream/adaptive_learner.pxi"


ctypedef fused Task:
    RowTask
    ColumnTask
    StreamTask


cdef int run_task(Task* task, Row* row_type) noexcept nogil:
    if Task is RowTask:
        return run_row_steps(task, row_type)
    elif Task is StreamTask:
        return run_stream_steps(task, row_type)
    else:
        return run_coordinate_steps(task, row_type)


include "dispatch.pxi"
