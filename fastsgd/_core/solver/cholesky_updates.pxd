"""Add or remove one variable of a factor from `KernelTable.factorize`, in O(size²).

Golub and Van Loan, "Matrix Computations", 4th edition, 2013, section 6.5.
"""

from libc.math cimport sqrt
from libc.string cimport memmove

from fastsgd._core.arrays cimport clear_array
from fastsgd._core.operations cimport KernelTable
from fastsgd._core.vector cimport MAX_LANES, pad_size


cdef inline bint append_variable(
    const KernelTable* kernels,
    double* factor,
    Py_ssize_t size,
    double* inverse_pivots,
    double* column,
    double diagonal,
    double min_pivot,
) noexcept nogil:
    """Return False, with the factor unchanged, if the pivot is not above `min_pivot`.

    `column` holds the matrix's new entries, padded with zeros, and is overwritten.
    """
    cdef Py_ssize_t i, pitch = pad_size(size), new_pitch = pad_size(size + 1)
    for i in range(size):
        column[i] *= inverse_pivots[i]
        kernels.add_multiple(
            column, -column[i], factor + i * pitch, i & -<Py_ssize_t>MAX_LANES, pitch
        )
    diagonal -= kernels.compute_dot(column, column, pitch)
    if not diagonal > min_pivot:
        return False
    for i in reversed(range(size if new_pitch > pitch else 0)):
        memmove(factor + i * new_pitch, factor + i * pitch, pitch * sizeof(double))
        clear_array(factor + i * new_pitch + pitch, new_pitch - pitch)
    for i in range(size):
        factor[i * new_pitch + size] = column[i]
    clear_array(factor + size * new_pitch, new_pitch)
    inverse_pivots[size] = 1.0 / sqrt(diagonal)
    return True


cdef inline void remove_variable(
    const KernelTable* kernels,
    double* factor,
    Py_ssize_t size,
    double* inverse_pivots,
    Py_ssize_t index,
) noexcept nogil:
    """Rotate its row into the later ones. It stays as a row with an inverse of 0."""
    cdef Py_ssize_t i, start, pitch = pad_size(size)
    cdef double* removed = factor + index * pitch
    cdef double* row
    cdef double ratio, secant
    inverse_pivots[index] = 0.0
    for i in range(index + 1, size):
        ratio, removed[i] = removed[i] * inverse_pivots[i], 0.0
        if ratio == 0.0:
            continue
        row, start = factor + i * pitch, i & -<Py_ssize_t>MAX_LANES
        secant = sqrt(1.0 + ratio * ratio)
        inverse_pivots[i] /= secant
        # A Givens rotation, as three shears.
        kernels.add_multiple(row, ratio / (1.0 + secant), removed, start, pitch)
        kernels.add_multiple(removed, -ratio / secant, row, start, pitch)
        kernels.add_multiple(row, ratio / (1.0 + secant), removed, start, pitch)
