from fastsgd._core.coordinates cimport Coordinate, CoordinateKernels, HessianView
from fastsgd._core.solver.hessian cimport Hessian
from fastsgd._core.solver.problem cimport Problem


cdef class CoordinateBackend:
    cdef Problem problem
    cdef Hessian hessian
    cdef const CoordinateKernels* kernels
    cdef HessianView view
    cdef double* initial_product  # at a step of 0
    cdef double intercept_gain  # The decrease from moving only the intercepts.

    cdef load_columns(
        self,
        const Py_ssize_t* indices,
        Py_ssize_t count,
        const double* gradient,
        Coordinate* coordinates,
    )
    cdef double compute_curvature(
        self, const double* first, const double* second, Py_ssize_t product_offset
    ) noexcept nogil
    cdef void add_intercept_steps(
        self, const double* reverse_step, const double* product, double* intercepts
    ) noexcept nogil
