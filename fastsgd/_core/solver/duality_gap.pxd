cimport cython

from fastsgd._core.layout cimport Buffer
from fastsgd._core.operations cimport DualScaling, RiskOperation
from fastsgd._core.solver.dual_projection cimport DualPoint, DualProjection
from fastsgd._core.solver.hessian cimport DenseHessian
from fastsgd._core.solver.penalty cimport IntervalVector, Penalty
from fastsgd._core.solver.problem cimport Problem


@cython.final
cdef class DualityGap:
    cdef Problem problem
    cdef Penalty penalty
    cdef Buffer scale_memory
    cdef double* scales  # The root mean square of each entry's shifted column.
    cdef double largest_scale
    # The relative error of a sum over the rows, whose roundings add as a random walk.
    cdef double noise
    cdef DualPoint dual
    cdef RiskOperation risk  # What summed `dual`, unless its `duals` are NULL.
    cdef DualProjection projection
    cdef double violation  # The largest that the projection must remove, over scale.
    cdef double projected_gap  # The gap, were the projection free.
    cdef bint is_ill_conditioned  # What `bound_by_hessian` found.
    # Of the last bound's dual point, before it was shrunk: its loss gap, and the root
    # mean square of the corrections that this loss gap omits.
    cdef double loss_gap, dual_error
    cdef double derivative_factor  # The shrinkage, if it was the derivative; else 0.
    cdef Buffer weights, class_correction

    cdef set_scales(self, DenseHessian gram)
    cdef double compute_score_size(self, const double* point) except -1
    cdef double estimate_score_error(
        self, const double* point, const double* sums
    ) except -1
    cdef DualPoint read_sums(
        self,
        double* sums,
        const double* point,
        const double* optimum,
        double multiplier,
    ) noexcept
    cdef double compute_gap(
        self,
        const DualPoint* dual,
        IntervalVector v,
        double tolerance,
        RiskOperation* risk,
    ) except? -1
    cdef double compute_imbalance(self, const double* sums) noexcept
    cdef satisfy_intercept_constraint(self, RiskOperation* risk, double* sums)
    cdef balance_classes(self, DualScaling* scaling, const double* imbalance)
    cdef void balance_stored_duals(self, RiskOperation* risk) noexcept
    cdef double bound_directly(
        self,
        RiskOperation* risk,
        double* sums,
        const double* point,
        const double* optimum,
        double multiplier,
        double tolerance,
    ) except? -1
    cdef plan_projection(self, double tolerance, double distance)
    cdef double bound_by_hessian(
        self, DenseHessian hessian, double tolerance
    ) except? -1
    cdef bint may_project_to(self, double tolerance) noexcept
    cdef double bound_by_extended_gram(self, double tolerance) except? -1
    cdef void write_shifted_v(self, const DualPoint* dual, double* v_low) noexcept
    cdef double bound_interior_mismatch(self, const DualPoint* dual) noexcept
