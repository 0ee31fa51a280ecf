cimport cython

from fastsgd._core.extended cimport ExtendedArray
from fastsgd._core.layout cimport Buffer
from fastsgd._core.operations cimport (
    ExtendedWeightOperation,
    HessianOperation,
    OperationKind,
    Smoothing,
)
from fastsgd._core.solver.executor cimport DataPass
from fastsgd._core.solver.problem cimport Problem


cdef class Hessian:
    cdef Problem problem
    cdef Buffer sums, weights
    cdef Buffer row_norms  # None unless rows are sampled.
    cdef bint uses_traces  # See `HessianOperation`.
    cdef double sample_size
    cdef double inverse_sampling_rate  # of the last update
    cdef double cost  # of the last update, in data passes
    cdef Py_ssize_t version  # Counts the changes that `assemble` has made.
    cdef double prefetched_sample_size  # 0 unless the last pass computed `sums`.

    cdef HessianOperation make_operation(
        self, OperationKind kind, const double* scores, Smoothing smoothing
    ) noexcept
    cdef prefetch_sums(
        self, DataPass* data_pass, const double* scores, Smoothing smoothing
    )
    cdef update(self, const double* scores, Smoothing smoothing)
    cdef prefetch_damping(self, DataPass* data_pass, double* spare_rows)
    cdef assemble(self, double damping)
    cdef double get_diagonal(self, Py_ssize_t j) noexcept


cdef class HessianOperator(Hessian):
    cdef Buffer diagonal
    cdef double damping

    cdef prefetch_sums(
        self, DataPass* data_pass, const double* scores, Smoothing smoothing
    )
    cdef assemble(self, double damping)
    cdef double get_diagonal(self, Py_ssize_t j) noexcept


cdef class GramSums(Hessian):
    cdef Buffer inverse_mean_squares
    cdef double full_cost, sequence_start, importance
    cdef double assembled_damping  # NaN if `matrix` is out of date.

    cdef prefetch_sums(
        self, DataPass* data_pass, const double* scores, Smoothing smoothing
    )
    cdef add_sampled_hessian(self, DataPass* data_pass, HessianOperation operation)
    cdef add_row_norms(self, DataPass* data_pass)
    cdef update(self, const double* scores, Smoothing smoothing)


cdef class DenseHessian(GramSums):
    cdef Buffer matrix
    cdef Buffer damping_gram  # Has a weight of 1 on every row.

    cdef double get_sampling_factor(self) noexcept
    cdef prefetch_damping(self, DataPass* data_pass, double* spare_rows)
    cdef double get_diagonal(self, Py_ssize_t j) noexcept
    cdef assemble(self, double damping)
    cdef void add_gram(
        self, const double* gram, Py_ssize_t a, Py_ssize_t b, double factor
    ) noexcept


cdef ExtendedArray split_buffer(Buffer buffer) noexcept


@cython.final
cdef class ExtendedMatrix:
    cdef Problem problem
    cdef Py_ssize_t size, pitch, column_count
    cdef Buffer memory, positions, coordinate_memory
    cdef ExtendedArray entries
    cdef Py_ssize_t* coordinates  # Each row's index in a point.
    # A combination of columns that cancels to this fraction of its terms counts as 0.
    cdef double resolution

    cdef Py_ssize_t get_row_index(self, Py_ssize_t coordinate) noexcept
    cdef compute_entries(self, DataPass* data_pass, const double* weights)
    cdef void add_gram(self, ExtendedArray gram, Py_ssize_t a, Py_ssize_t b) noexcept


cdef class ExtendedHessian(Hessian):
    cdef ExtendedMatrix matrix
    cdef ExtendedWeightOperation operation
    cdef bint is_current

    cdef update(self, const double* scores, Smoothing smoothing)
    cdef assemble(self, double damping)
