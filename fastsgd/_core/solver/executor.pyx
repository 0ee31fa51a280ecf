"""Data passes: several operations that share one reading of the rows.

A pass sums over fixed blocks of rows in order, so its result does not depend on the
number of threads.
"""

from collections import deque

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pycapsule cimport PyCapsule_GetPointer

from fastsgd._core.arrays cimport add_multiple, clear_array
from fastsgd._core.data cimport Dataset, DatasetView
from fastsgd._core.extended cimport ExtendedArray, add_to_elements, load_extended
from fastsgd._core.layout cimport Buffer
from fastsgd._core.operations cimport (
    EXTENDED_GRAM,
    GRADIENT_BATCH,
    MAX_SCORE,
    SCALAR_COUNT,
    AnyOperation,
    Block,
    KernelTable,
    Operation,
)
from fastsgd._core.vector cimport LANES, MAX_LANES, pad_size


cdef Py_ssize_t count_sums(const DataPass* data_pass) noexcept nogil:
    cdef Py_ssize_t index, count = 0
    for index in range(data_pass.count):
        count += get_operation(data_pass, index).sum_count
    return count


cdef void clear_sums(const DataPass* data_pass) noexcept nogil:
    cdef const Operation* operation
    cdef Py_ssize_t index
    for index in range(data_pass.count):
        operation = get_operation(data_pass, index)
        if operation.sum_count:
            clear_array(operation.sums, operation.sum_count)


cdef void accumulate_sums(const DataPass* data_pass, double* block_sums) noexcept nogil:
    """Reduce `block_sums`, the operations' concatenated results, into their sums."""
    cdef const Operation* operation = get_operation(data_pass, 0)
    cdef Py_ssize_t index, j, low_offset, plain_count
    cdef ExtendedArray totals, terms
    if operation.kind == MAX_SCORE:
        operation.sums[0] = max(operation.sums[0], block_sums[0])
        return
    for index in range(data_pass.count):
        operation = get_operation(data_pass, index)
        low_offset = operation.sum_count // 2 * operation.has_low_parts
        # The scalar sums may be infinite, which double-double addition makes NaN.
        plain_count = SCALAR_COUNT if low_offset else operation.sum_count
        add_multiple(operation.sums, 1.0, block_sums, 0, plain_count)
        totals = ExtendedArray(operation.sums, operation.sums + low_offset)
        terms = ExtendedArray(block_sums, block_sums + low_offset)
        for j from SCALAR_COUNT <= j < low_offset by LANES:
            add_to_elements(totals, j, load_extended(terms, j))
        block_sums += operation.sum_count


cdef class PassExecutor:
    """Holds the rows, and the per-row arrays of the solvers."""

    def __init__(self, kernel_table):
        self.kernels = <KernelTable*>PyCapsule_GetPointer(kernel_table, "KernelTable")

    cdef Buffer allocate_rows(self, Py_ssize_t values_per_row):
        raise NotImplementedError

    cdef execute(self, const DataPass* data_pass):
        raise NotImplementedError


@cython.final
cdef class Worker:
    """The buffers for computing one block at a time."""

    cdef const KernelTable* kernels
    cdef const DatasetView* data_view
    cdef const DataPass* data_pass
    cdef Buffer sums, scratch

    cdef assign_pass(self, const DataPass* data_pass):
        self.data_pass = data_pass
        if self.sums is None or self.sums.size < count_sums(data_pass):
            self.sums = Buffer(count_sums(data_pass))

    def run_block(self, Py_ssize_t start, Py_ssize_t stop):
        cdef Block block = Block(self.data_view, start, stop, self.scratch.start)
        cdef double* sums = self.sums.start
        cdef Py_ssize_t index
        with nogil:
            clear_array(sums, count_sums(self.data_pass))
            for index in range(self.data_pass.count):
                self.kernels.evaluate_block(
                    get_operation(self.data_pass, index), &block, sums
                )
                sums += get_operation(self.data_pass, index).sum_count

    cdef accumulate_result(self):
        with nogil:
            accumulate_sums(self.data_pass, self.sums.start)


cdef class LocalExecutor(PassExecutor):
    """Computes on this thread, or on the `thread_count` threads of `thread_pool`.

    With rows on disk, `allocate_file(size)` returns zeros for the largest arrays.
    """

    cdef Dataset dataset
    cdef object thread_pool, allocate_file
    cdef list workers

    def __init__(
        self,
        kernel_table,
        Dataset dataset,
        block_rows,
        gram_dimension,
        thread_pool=None,
        thread_count=1,
        allocate_file=None,
    ):
        PassExecutor.__init__(self, kernel_table)
        cdef Worker worker
        cdef Py_ssize_t scratch_size = max(
            self.kernels.get_scratch_size(dataset.view.n_scores),
            self.kernels.get_panel_size(gram_dimension),
        )
        self.dataset, self.data_view = dataset, &dataset.view
        self.block_rows, self.thread_pool = pad_size(block_rows), thread_pool
        self.is_io_bound, self.allocate_file = allocate_file is not None, allocate_file
        self.workers = []
        # One spare keeps the threads busy while a finished block is being added.
        for _ in range(1 if thread_pool is None else thread_count + 1):
            worker = Worker()
            worker.kernels, worker.data_view = self.kernels, self.data_view
            worker.scratch = Buffer(scratch_size)
            self.workers.append(worker)

    cdef Buffer allocate_rows(self, Py_ssize_t values_per_row):
        cdef Py_ssize_t size = pad_size(self.data_view.matrix.n_rows) * values_per_row
        if values_per_row == 1 or self.allocate_file is None:
            return Buffer(size)
        return Buffer(size, self.allocate_file(size + MAX_LANES))

    cdef reserve_scratch(self, const AnyOperation* operation):
        cdef Py_ssize_t size = 0
        cdef Worker worker
        if operation.header.kind == EXTENDED_GRAM:
            size = 2 * pad_size(operation.extended_gram.column_count + 1)
        elif operation.header.kind == GRADIENT_BATCH:
            size = self.kernels.get_scratch_size(operation.batch.point_count)
        for worker in self.workers:
            if worker.scratch.size < size:
                worker.scratch = Buffer(size)

    cdef execute(self, const DataPass* data_pass):
        cdef Worker worker = self.workers[0]
        cdef const Operation* operation
        cdef Py_ssize_t index, start, n_rows = self.data_view.matrix.n_rows
        for index in range(data_pass.count):
            self.reserve_scratch(&data_pass.operations[index])
        cdef Block block = Block(self.data_view, 0, n_rows, worker.scratch.start)
        clear_sums(data_pass)
        PyErr_CheckSignals()
        if n_rows <= self.block_rows:
            with nogil:
                for index in range(data_pass.count):
                    operation = get_operation(data_pass, index)
                    self.kernels.evaluate_block(operation, &block, operation.sums)
        elif self.thread_pool is None:
            worker.assign_pass(data_pass)
            for start from 0 <= start < n_rows by self.block_rows:
                PyErr_CheckSignals()
                worker.run_block(start, min(start + self.block_rows, n_rows))
                worker.accumulate_result()
        else:
            for worker in self.workers:
                worker.assign_pass(data_pass)
            self.execute_on_threads(n_rows)

    cdef execute_on_threads(self, Py_ssize_t n_rows):
        cdef Worker worker
        idle, busy = list(self.workers), deque()
        starts = deque(range(0, n_rows, self.block_rows))
        try:
            while starts or busy:
                if starts and idle:
                    worker, start = idle.pop(), starts.popleft()
                    stop = min(start + self.block_rows, n_rows)
                    future = self.thread_pool.submit(worker.run_block, start, stop)
                    busy.append((worker, future))
                else:
                    worker, future = busy[0]
                    future.result()
                    worker.accumulate_result()
                    idle.append(busy.popleft()[0])
        except BaseException:
            self.thread_pool.shutdown()  # The pass lives on the caller's stack.
            raise
