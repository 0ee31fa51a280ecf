cimport cython

from fastsgd._core.layout cimport Buffer
from fastsgd._core.solver.hessian cimport GramSums, HessianOperator
from fastsgd._core.solver.problem cimport Problem


@cython.final
cdef class Preconditioner:
    cdef Problem problem
    cdef HessianOperator moments
    cdef GramSums gram  # None until `use_gram`.
    cdef double l2  # of the last `assemble`
    cdef bint is_flat  # Whether D is proportional to the penalty.
    cdef Buffer means, inverse_roots  # Laid out as the coefficients are.
    cdef Buffer class_weights, work
    cdef Buffer factor, inverse_pivots  # of C

    cdef set_spare_rows(self, Buffer spare_rows)
    cdef use_gram(self, double sample_size, double sequence_start)
    cdef set_null_moments(self)
    cdef update_moments(self, const double* scores)
    cdef update_gram(self, const double* scores)
    cdef assemble(self)
    cdef void assemble_class(self, Py_ssize_t c, double min_weight) noexcept
    cdef factorize_correlations(self)
    cdef void apply_inverse(self, double* vector) noexcept nogil
    cdef void center_classes(self, double* point) noexcept nogil
