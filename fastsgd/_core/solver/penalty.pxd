cimport cython
from libc.math cimport INFINITY

from fastsgd._core.sets cimport Bounds
from fastsgd._core.vector cimport LANES, load, splat, vec


cpdef enum ConstraintKind:
    NO_CONSTRAINT
    BALL
    L1_BALL
    SIMPLEX


# Coefficient j adds this to the Lagrangian:
# quadratic·w²/2 + threshold·|w| - (linear + center_weight·center[j])·w
cdef struct SeparableTerms:
    double quadratic, threshold, linear, center_weight


cdef struct Interval:
    double low, high


# Entry j of v lies within error_factor·errors[j] of values[j].
cdef struct IntervalVector:
    const double* values
    const double* errors
    double error_factor


# A factor on the dual point, and the gap that it leaves.
cdef struct DualShrinkage:
    double factor, gap


@cython.final
cdef class Penalty:
    cdef double l2, l1
    cdef ConstraintKind constraint
    cdef double constraint_bound  # The radius or the total.
    cdef Bounds bounds
    cdef bint is_bounded
    cdef double* center
    cdef Py_ssize_t size
    cdef list buffers
    cdef const double* weights  # Packed, with 1 in the padding; NULL if all are 1.
    cdef double min_weight
    # Group g has the packed indices group_members[group_starts[g]:group_starts[g + 1]].
    # If `group_count` is not 0, each coefficient is in exactly one group.
    cdef Py_ssize_t group_count
    cdef const Py_ssize_t* group_starts
    cdef const Py_ssize_t* group_members
    cdef const double* group_weights  # √|g|·p_g
    cdef const double* group_flags  # Packed: 1 where a group's norm is not separable.

    cdef double compute_group_norm(self, const double* w, Py_ssize_t g) noexcept nogil
    cdef double compute_value(self, const double* w) noexcept nogil
    cdef double compute_directional_derivative(
        self, const double* start, const double* step, double length
    ) noexcept nogil
    cdef double compute_l2_curvature(self, const double* step) noexcept nogil
    cdef double get_normal(self, const double* w, Py_ssize_t j) noexcept nogil
    cdef double evaluate_constraint(self, const double* w) noexcept nogil
    cdef void restore_feasibility(self, double* w) noexcept nogil
    cdef void shrink_into_ball(self, double* w, double excess) noexcept nogil
    cdef bint contains(self, const double* w) noexcept nogil
    cdef void write_thresholds(
        self, const double* point, double multiplier, double* thresholds
    ) noexcept nogil
    cdef Interval compute_subdifferential(
        self, const double* point, double multiplier, double threshold, Py_ssize_t j
    ) noexcept nogil
    cdef double compute_set_radius(self, const double* point) noexcept nogil
    cdef double estimate_error_cost(
        self,
        double error,
        double radius,
        double weight,
        double multiplier,
        double objective,
    ) noexcept nogil
    cdef DualShrinkage choose_shrinkage(
        self,
        const double* w,
        IntervalVector v,
        double multiplier,
        double objective,
        double tolerance,
    ) noexcept nogil
    cdef double compute_dual_scaling(
        self, IntervalVector v, double* multiplier, double max_weight
    ) noexcept nogil
    cdef double compute_simplex_scaling(
        self, IntervalVector v, double* multiplier, double max_weight
    ) noexcept nogil
    cdef double compute_gap(
        self,
        const double* w,
        IntervalVector v,
        double factor,
        double multiplier,
        double objective,
    ) noexcept nogil

    cdef inline double get_weight(self, Py_ssize_t j) noexcept nogil:
        return self.weights[j] if self.weights else 1.0

    cdef inline vec load_weights(self, Py_ssize_t j) noexcept nogil:
        return load(self.weights + j, LANES) if self.weights else splat(1.0)

    cdef inline SeparableTerms get_weighted_terms(
        self, double multiplier, double weight
    ) noexcept nogil:
        cdef SeparableTerms terms
        terms.center_weight = multiplier if self.constraint == BALL else 0.0
        terms.quadratic = self.l2 * weight + terms.center_weight
        terms.threshold = self.l1 * weight
        terms.threshold += multiplier if self.constraint == L1_BALL else 0.0
        terms.linear = -multiplier if self.constraint == SIMPLEX else 0.0
        return terms

    cdef inline SeparableTerms get_terms(self, double multiplier) noexcept nogil:
        """Return the terms of a coefficient of weight 1."""
        return self.get_weighted_terms(multiplier, 1.0)

    cdef inline SeparableTerms get_coefficient_terms(
        self, double multiplier, Py_ssize_t j
    ) noexcept nogil:
        """Return coefficient j's terms. In a group, the norm replaces `threshold`."""
        return self.get_weighted_terms(multiplier, self.get_weight(j))

    cdef inline vec load_quadratic_terms(
        self, double multiplier, Py_ssize_t j
    ) noexcept nogil:
        cdef vec shared = splat(self.get_weighted_terms(multiplier, 0.0).quadratic)
        return splat(self.l2) * self.load_weights(j) + shared

    cdef inline vec load_thresholds(
        self, double multiplier, Py_ssize_t j
    ) noexcept nogil:
        cdef vec shared = splat(self.get_weighted_terms(multiplier, 0.0).threshold)
        return splat(self.l1) * self.load_weights(j) + shared

    cdef inline bint is_separable_group(self, Py_ssize_t g) noexcept nogil:
        """Return whether `get_coefficient_terms` is exact for the members of g."""
        cdef Py_ssize_t first = self.group_members[self.group_starts[g]]
        return not (self.l1 and self.group_flags[first])

    cdef inline bint is_coercive(self) noexcept nogil:
        """Return whether the penalty or a ball bounds every coefficient."""
        if self.constraint == BALL or self.constraint == L1_BALL:
            return True
        return (self.l2 > 0.0 or self.l1 > 0.0) and self.min_weight > 0.0

    cdef inline bint may_diverge(self, Py_ssize_t j, double direction) noexcept nogil:
        """Return whether w[j] is unpenalised, and unbounded in this direction."""
        if (self.l2 > 0.0 or self.l1 > 0.0) and self.get_weight(j) > 0.0:
            return False
        if direction > 0.0:
            return self.get_upper(j) == INFINITY
        return self.get_lower(j) == -INFINITY

    cdef inline double get_lower(self, Py_ssize_t j) noexcept nogil:
        return self.bounds.lower[j & self.bounds.mask]

    cdef inline double get_upper(self, Py_ssize_t j) noexcept nogil:
        return self.bounds.upper[j & self.bounds.mask]

    cdef inline double get_center(self, Py_ssize_t j) noexcept nogil:
        return self.center[j] if self.center else 0.0

    cdef inline vec load_linear_terms(
        self, const SeparableTerms* terms, Py_ssize_t j
    ) noexcept nogil:
        if not self.center:
            return splat(terms.linear)
        return splat(terms.center_weight) * load(self.center + j, LANES)
