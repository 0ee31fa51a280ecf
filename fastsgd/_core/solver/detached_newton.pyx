"""Newton's method for a path, whose solutions need not have scores in the rows.

A subclass first tries each penalty in `solve_detached`. If that fails, Newton's method
continues on the rows from its point.
"""

from fastsgd._core.arrays cimport copy_array
from fastsgd._core.solver.newton cimport Newton
from fastsgd._core.solver.subproblem cimport NewtonModel


cdef class DetachedNewton(Newton):
    def __init__(self, NewtonModel model, *stopping_rule):
        Newton.__init__(self, model, *stopping_rule)
        self.point = self.allocate(self.problem.parameter_count)
        self.sums = self.allocate(self.problem.get_sums_size())

    def set_penalty(self, l2, l1, recession):
        Newton.set_penalty(self, l2, l1, recession)
        self.uses_rows = False

    def iterate(self, max_iterations):
        self.uses_rows |= (
            not self.state.is_feasible
            or self.damping != 0.0
            or self.state.smoothing.parameter != 0.0
            or self.may_lack_optimum() and self.known_recession is not None
        )
        if not self.uses_rows and self.solve_detached():
            self.finished, self.iterations = True, self.iterations + 1
        else:
            self.return_to_rows()
            Newton.iterate(self, max_iterations)

    cpdef finalize_certificate(self):
        self.return_to_rows()
        Newton.finalize_certificate(self)

    cdef bint solve_detached(self) except -1:
        """Return whether the incumbent is certified, and accurate enough."""
        raise NotImplementedError

    cdef bint certify_point(self, double* point, const double* sums) except -1:
        """Return whether the gradient in `sums` suffices for convergence."""
        self.update_incumbent(point, sums)
        copy_array(self.dual_sums, sums, self.problem.get_sums_size())
        self.certify_dual(NULL, point, point, self.model.multiplier)
        if self.has_constant_hessian():
            self.bound_by_hessian()
        return self.has_converged()

    cdef return_to_rows(self):
        if self.has_point:
            self.state.evaluate_trial(self.point, True, not self.has_hessian)
            self.accept_trial(self.point)
            self.update_incumbent(self.state.point, self.state.sums)
        self.has_point, self.uses_rows = False, True
