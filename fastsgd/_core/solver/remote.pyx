"""Data passes over rows that other processes hold.

An operation travels as a dict of its fields, with copies of its model-sized arrays. A
per-row array never travels: its field is an identifier, under which each partition
stores its own part.
"""

from functools import partial

import numpy as np

from libc.math cimport M_SQRT2
from libc.string cimport memset

from fastsgd._core.reduction import add_pass_sums

from fastsgd._core.layout cimport Buffer, borrow_array
from fastsgd._core.loss cimport make_loss
from fastsgd._core.operations cimport (
    DIRECTION,
    EXTENDED_GRAM,
    EXTENDED_WEIGHTS,
    GRADIENT_BATCH,
    HESSIAN,
    HESSIAN_DIAGONAL,
    HESSIAN_PRODUCT,
    LINE_SEARCH,
    MAX_SCORE,
    RISK,
    ROW_NORMS,
    STORED,
    AnyOperation,
    DirectionOperation,
    ExtendedWeightOperation,
    GradientBatchOperation,
    HessianOperation,
    LineSearchOperation,
    Operation,
    OperationKind,
    RiskOperation,
    Smoothing,
)
from fastsgd._core.solver.executor cimport (
    DataPass,
    PassExecutor,
    accumulate_sums,
    clear_sums,
    get_operation,
)
from fastsgd._core.sources cimport Point
from fastsgd._core.vector cimport pad_size


cdef class FieldCodec:
    """Copies an operation's fields to or from the dict `fields`."""

    cdef dict fields
    cdef bint is_decoding
    cdef Py_ssize_t dim, n_scores
    cdef list arrays  # They own the memory that decoded pointers refer to.

    cdef copy_real(self, str name, double* field):
        if self.is_decoding:
            field[0] = self.fields[name]
        else:
            self.fields[name] = field[0]

    cdef copy_size(self, str name, Py_ssize_t* field):
        cdef double value = field[0]
        self.copy_real(name, &value)
        field[0] = <Py_ssize_t>value

    cdef copy_int(self, str name, void* field):
        """Copy a flag or an enum."""
        cdef double value = (<int*>field)[0]
        self.copy_real(name, &value)
        (<int*>field)[0] = <int>value

    cdef copy_vector(self, str name, const void* field, Py_ssize_t length):
        cdef double** pointer = <double**>field
        if self.is_decoding and name in self.fields:
            pointer[0] = self.get_address(self.fields[name], length)
        elif pointer[0]:
            self.fields[name] = borrow_array(self, pointer[0], (length,)).copy()

    cdef copy_rows(self, str name, const void* field, bint is_output):
        raise NotImplementedError

    cdef double* get_address(self, array, Py_ssize_t length) except NULL:
        array = np.require(array, np.float64, ["C", "A"])
        if len(array) != length:
            raise RuntimeError(
                f"An array has {len(array)} entries where {length} were expected: a "
                "partition changed its size between two data passes, or the workers "
                "run another version of fastsgd. Persist X, and install one version."
            )
        self.arrays.append(array)
        return <double*><size_t>array.ctypes.data

    cdef copy_point(self, str name, Point* point, Py_ssize_t coefficient_count):
        self.copy_vector(name, &point.coefficients, coefficient_count)
        self.copy_vector(name + "_intercept", &point.intercept, self.n_scores)

    cdef copy_scores(self, const double** scores, Smoothing* smoothing):
        self.copy_rows("scores", scores, False)
        self.copy_rows("multipliers", &smoothing.multipliers, False)
        self.copy_real("smoothing", &smoothing.parameter)

    cdef copy_risk(self, RiskOperation* risk):
        self.copy_point("point", &risk.point, risk.header.coefficient_count)
        self.copy_point("point_low", &risk.point_low, risk.header.coefficient_count)
        self.copy_int("needs_gradient", &risk.needs_gradient)
        self.copy_int("needs_loss", &risk.needs_loss)
        self.copy_int("dual_source", &risk.dual_source)
        self.copy_real("positive", &risk.scaling.positive)
        self.copy_real("negative", &risk.scaling.negative)
        self.copy_real("factor", &risk.scaling.factor)
        self.copy_vector("correction", &risk.scaling.class_correction, self.n_scores)
        self.copy_real("radius", &risk.radius)
        self.copy_scores(&risk.scores, &risk.smoothing)
        self.copy_rows("hessian_weights", &risk.hessian_weights, False)
        self.copy_rows("base_duals", &risk.base_duals, False)
        self.copy_rows("row_norms", &risk.row_norms, False)
        self.copy_rows("duals", &risk.duals, risk.dual_source != STORED)
        self.copy_rows("scores_out", &risk.scores_out, True)
        self.copy_rows("projection_weights", &risk.projection_weights, True)

    cdef copy_hessian(self, HessianOperation* hessian):
        self.copy_int("has_unit_weights", &hessian.has_unit_weights)
        self.copy_int("uses_traces", &hessian.uses_traces)
        self.copy_real("sample_size", &hessian.sample_size)
        self.copy_real("last_importance", &hessian.last_importance)
        self.copy_real("sequence_start", &hessian.sequence_start)
        self.copy_scores(&hessian.scores, &hessian.smoothing)
        self.copy_rows("row_norms", &hessian.row_norms, False)
        self.copy_rows("weights", &hessian.weights, True)

    cdef copy_batch(self, GradientBatchOperation* batch):
        self.copy_size("point_count", &batch.point_count)
        self.copy_size("column_count", &batch.column_count)
        cdef Py_ssize_t k = batch.point_count
        self.copy_vector("columns", &batch.columns, batch.column_count)
        self.copy_vector("points", &batch.points.coefficients, pad_size(self.dim * k))
        self.copy_vector("intercepts", &batch.points.intercept, pad_size(k))

    cdef copy_header(self, Operation* header):
        self.copy_int("kind", &header.kind)
        self.copy_int("loss", &header.loss.kind)
        self.copy_real("loss_parameter", &header.loss.parameter)
        header.loss = make_loss(header.loss.kind, header.loss.parameter)
        self.copy_real("min_target", &header.target_range.lower)
        self.copy_real("max_target", &header.target_range.upper)
        self.copy_vector("shift", &header.shift, pad_size(self.dim))
        self.copy_size("coefficient_count", &header.coefficient_count)
        self.copy_int("is_extended", &header.is_extended)
        self.copy_size("sum_count", &header.sum_count)
        self.copy_int("has_low_parts", &header.has_low_parts)

    cdef copy_operation(self, AnyOperation* operation):
        """Per-row inputs precede outputs, since an operation may overwrite an input."""
        self.copy_header(&operation.header)
        cdef OperationKind kind = operation.header.kind
        cdef Py_ssize_t size = operation.header.coefficient_count
        cdef Py_ssize_t pitch = pad_size(self.dim)
        cdef LineSearchOperation* search = &operation.line_search
        cdef ExtendedWeightOperation* extended = &operation.extended_weights
        cdef DirectionOperation* test = &operation.direction
        if kind == RISK:
            self.copy_risk(&operation.risk)
        elif kind == LINE_SEARCH:
            self.copy_scores(&search.scores, &search.smoothing)
            self.copy_rows("trial_scores", &search.trial_scores, False)
            self.copy_int("is_difference", &search.is_difference)
            self.copy_real("step_length", &search.step_length)
            self.copy_rows("scores_out", &search.scores_out, True)
        elif kind == ROW_NORMS:
            self.copy_vector("scales", &operation.row_norms.inverse_mean_squares, pitch)
            self.copy_rows("row_norms", &operation.row_norms.row_norms, True)
        elif kind in (HESSIAN, HESSIAN_DIAGONAL):
            self.copy_hessian(&operation.hessian)
        elif kind == HESSIAN_PRODUCT:
            self.copy_point("vector", &operation.product.vector, size)
            self.copy_rows("weights", &operation.product.weights, False)
            self.copy_real("damping", &operation.product.damping)
        elif kind == EXTENDED_WEIGHTS:
            self.copy_scores(&extended.scores, &extended.smoothing)
            self.copy_rows("base_duals", &extended.base_duals, False)
            self.copy_real("damping", &extended.damping)
            self.copy_rows("weights", &extended.weights, True)
        elif kind == EXTENDED_GRAM:
            self.copy_rows("weights", &operation.extended_gram.weights, False)
            self.copy_vector("positions", &operation.extended_gram.positions, pitch)
            self.copy_size("column_count", &operation.extended_gram.column_count)
        elif kind == DIRECTION:
            self.copy_point("direction", &test.direction, size)
            self.copy_int("is_one_sided", &test.is_one_sided)
            self.copy_real("min_term_size", &test.min_term_size)
            self.copy_rows("weights", &test.weights, False)
            self.copy_rows("base_duals", &test.base_duals, False)
            self.copy_rows("duals", &test.duals, True)
        elif kind == MAX_SCORE:
            self.copy_rows("scores", &operation.max_score.scores, False)
            self.copy_real("reference", &operation.max_score.reference)
            self.copy_real("sign", &operation.max_score.sign)
        elif kind == GRADIENT_BATCH:
            self.copy_batch(&operation.batch)


cdef class Encoder(FieldCodec):
    cdef set reads, writes

    cdef copy_rows(self, str name, const void* field, bint is_output):
        cdef const double* placeholder = (<double**>field)[0]
        if placeholder:
            self.fields[name] = identifier = int(placeholder[0])
            if identifier not in self.writes:
                (self.writes if is_output else self.reads).add(identifier)


cdef class Decoder(FieldCodec):
    cdef dict stored, written
    cdef Py_ssize_t length

    cdef copy_rows(self, str name, const void* field, bint is_output):
        if name not in self.fields:
            return
        identifier = self.fields[name]
        array = self.written.get(identifier, self.stored.get(identifier))
        if is_output or array is None:
            array = np.zeros(self.length)
        if is_output:
            self.written[identifier] = array
        (<double**>field)[0] = self.get_address(array, self.length)


cdef class RemoteExecutor(PassExecutor):
    """`send(message, reads, writes, reduce)` reduces each `execute_message`'s sums.

    `reads` and `writes` are the identifiers of the per-row arrays that are involved.
    """

    cdef object send
    cdef Py_ssize_t dim, n_scores, array_count

    def __init__(self, kernel_table, send, dim, n_scores):
        PassExecutor.__init__(self, kernel_table)
        self.send, self.dim, self.n_scores = send, dim, n_scores
        self.is_io_bound = self.is_remote = True

    cdef Buffer allocate_rows(self, Py_ssize_t _values_per_row):
        """Return a placeholder that holds only the array's identifier."""
        cdef Buffer placeholder = Buffer(1)
        self.array_count += 1
        placeholder.start[0] = self.array_count
        return placeholder

    cdef execute(self, const DataPass* data_pass):
        cdef Encoder encoder = Encoder()
        cdef AnyOperation operation
        cdef Py_ssize_t index, start = 0
        encoder.dim, encoder.n_scores = self.dim, self.n_scores
        encoder.reads, encoder.writes, encoder.arrays = set(), set(), []
        message, extended_spans = [], []
        for index in range(data_pass.count):
            operation, encoder.fields = data_pass.operations[index], {}
            encoder.copy_operation(&operation)
            message.append(encoder.fields)
            if operation.header.has_low_parts:
                extended_spans.append((start, operation.header.sum_count // 2))
            start += operation.header.sum_count
        reduce = partial(add_pass_sums, extended_spans)
        if get_operation(data_pass, 0).kind == MAX_SCORE:
            reduce = np.maximum
        sums = self.send(message, encoder.reads, encoder.writes, reduce)
        clear_sums(data_pass)
        accumulate_sums(data_pass, encoder.get_address(sums, start))


def execute_message(PassExecutor executor, message, dict stored, partition_index):
    """Return a partition's sums for a data pass, and the per-row arrays that it wrote.

    `stored` holds earlier arrays by identifier, and is left unchanged.
    """
    cdef Decoder decoder = Decoder()
    cdef DataPass data_pass
    cdef AnyOperation* operation
    cdef Buffer sums = Buffer(sum([int(fields["sum_count"]) for fields in message]))
    cdef double* start = sums.start
    decoder.dim = executor.data_view.matrix.dim
    decoder.n_scores = executor.data_view.n_scores
    decoder.length = pad_size(executor.data_view.matrix.n_rows) * decoder.n_scores
    decoder.is_decoding, decoder.arrays = True, []
    decoder.stored, decoder.written = stored, {}
    memset(&data_pass, 0, sizeof(data_pass))
    for decoder.fields in message:
        operation = &data_pass.operations[data_pass.count]
        data_pass.count += 1
        decoder.copy_operation(operation)
        operation.header.sums = start
        start += operation.header.sum_count
        if operation.header.kind == HESSIAN:  # Partitions sample different rows.
            operation.hessian.sequence_start += partition_index * M_SQRT2
    executor.execute(&data_pass)
    return sums.array(), decoder.written
