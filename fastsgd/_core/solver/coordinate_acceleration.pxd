cimport cython

from fastsgd._core.layout cimport Buffer
from fastsgd._core.operations cimport KernelTable
from fastsgd._core.solver.coordinate_backend cimport CoordinateBackend
from fastsgd._core.solver.coordinate_candidates cimport CandidateSet


cdef enum:
    MAX_HISTORY = 6  # Heuristic: more steps rarely save a sweep.


# A vector has the candidates' coefficients, padded, and then their `product`.
@cython.final
cdef class SubspaceAccelerator:
    cdef CandidateSet candidates
    cdef CoordinateBackend backend
    cdef const KernelTable* kernels
    cdef Buffer memory
    cdef Py_ssize_t product_offset, vector_size, history_size
    cdef double* iterate
    cdef (double*)[MAX_HISTORY] history  # The newest step is first.
    cdef double* step
    cdef double* scratch
    # The derivatives of the penalty plus the model's linear term, on the current face.
    cdef double* slopes
    # Its Hessian is diag(curvatures), less radial·radialᵀ within each group.
    cdef double* curvatures
    cdef double* radial

    cdef reserve_memory(self)
    cdef void begin_sweep(self, Py_ssize_t max_history) noexcept nogil
    cdef void end_sweep(self) noexcept nogil
    cdef void add_vector(
        self, double* out, double factor, const double* vector
    ) noexcept nogil
    cdef void move_coordinate(
        self, double* vector, Py_ssize_t a, double value
    ) noexcept nogil
    cdef double compute_change(self, const double* step) noexcept nogil
    cdef double extrapolate_iterates(self) noexcept nogil
    cdef void expand_penalty(self) noexcept nogil
    cdef void multiply_penalty_hessian(self, const double* step) noexcept nogil
    cdef void solve_subspace(self, double* factors) noexcept nogil
    cdef void project_step(self) noexcept nogil
