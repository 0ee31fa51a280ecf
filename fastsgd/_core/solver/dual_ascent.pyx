"""Stochastic dual coordinate ascent (SDCA) inside a proximal-point method.

Each epoch works on F(w) + Σ κⱼ·(wⱼ - cⱼ)²/2, where c is the last epoch's point:

    uᵢ ← the dual's maximiser in uᵢ,    v ← v - pᵢ·Δuᵢ·xᵢ,    w = prox(v + κ·c)

The proximal term covers the intercept, allows l2 = 0, and offsets the columns' scales.

Shalev-Shwartz and Zhang, "Accelerated proximal stochastic dual coordinate ascent for
regularized loss minimization", arXiv:1309.2375.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, isfinite
from libc.stdint cimport int64_t, uint64_t

from fastsgd._core.arrays cimport add_multiple, clamp, clear_array, copy_array
from fastsgd._core.data cimport get_relative_weight
from fastsgd._core.layout cimport Buffer
from fastsgd._core.loss cimport is_nonsmooth
from fastsgd._core.operations cimport (
    DUAL_SQUARE,
    HAS_THRESHOLDS,
    LOSS,
    AscentTask,
    Block,
    RiskOperation,
)
from fastsgd._core.sampling cimport Sampler, generate_index, restart_sampler
from fastsgd._core.sets cimport HAS_BOX, HAS_L1, compute_inverse_metric
from fastsgd._core.solver.penalty cimport NO_CONSTRAINT, SeparableTerms
from fastsgd._core.solver.problem cimport Problem
from fastsgd._core.solver.solver cimport Solver
from fastsgd._core.solver.subproblem cimport DiagonalProxSolver
from fastsgd._core.sources cimport Point
from fastsgd._core.vector cimport (
    LANES,
    load,
    madd,
    pad_size,
    positive_part,
    reduce_sum,
    select_less,
    splat,
    store,
    vec,
    vec_abs,
    vec_max,
)


cdef enum:
    PART_COUNT = 32  # Enough to mix sorted rows, and few enough for sequential reads.
    MAX_EPOCHS = 20000
    MAX_STALLED_EPOCHS = 300  # and twice those before the last progress
    SCREENING_START = 4  # The first epochs move every coefficient far.
    AVERAGING_START = 10  # Well-conditioned problems have converged by then.
    MIN_RESTART_PERIOD = 5  # in epochs; a shorter average would smooth too little
    # A certificate costs a data pass. Whatever the predicted gap, one is computed after
    # this many epochs, or this many decreases of κ.
    MAX_CERTIFICATE_PERIOD = 30
    MAX_SCALE_DECREASES = 3


# Entries of X between two checks for Ctrl-C: a few milliseconds.
cdef double SLICE_ENTRIES = 2e6
# Beyond this multiple of its natural value, the proximal term stops all progress.
cdef double MAX_SCALE_GROWTH = 1e5
# The proximal scale doubles while the dual increase is this multiple of the distance.
cdef double MAX_INCREASE_RATIO = 50
# A coefficient is screened if its input, plus a margin times its decaying maximum
# change, is below this fraction of the l1 threshold.
cdef double SCREENING_FRACTION = 0.95
cdef double CHANGE_MARGIN = 1.5
cdef double CHANGE_DECAY = 0.7
# The remaining thresholds are heuristics that trade epochs against stability.
# κ starts at up to this multiple of its natural value, unless l2 is already as strong.
cdef double MAX_INITIAL_GROWTH = 16.0
# A point has diverged if it exceeds the incumbent by this fraction of the gap.
cdef double DIVERGENCE_GAP_FRACTION = 0.2
# Progress that has not fallen to this fraction since the last restart is oscillation.
cdef double OSCILLATION_PROGRESS = 0.5
# Each restart relaxes the lower limit that a divergence has put on κ.
cdef double MIN_SCALE_DECAY = 0.8
# κ halves if the proximal distance exceeds this fraction of the dual residual.
cdef double RESIDUAL_FRACTION = 0.3


@cython.final
cdef class DualAscent(Solver):
    cdef AscentTask task
    cdef DiagonalProxSolver model
    cdef Sampler sampler
    # Rows are shuffled within windows, so that a file is read in order. A window takes
    # `strip_rows` consecutive rows from each of PART_COUNT parts, in case X is sorted.
    cdef Py_ssize_t window_count, strip_rows
    cdef uint64_t epoch_key
    cdef double* point
    cdef double* proximal_center  # c
    cdef double* prox_input  # v + κ·c
    cdef double* proximal_weights  # κ
    cdef double* column_scales  # κ + l2, before the factor `proximal_scale`
    cdef double* inverse_metric
    cdef double* thresholds  # NULL without penalty weights
    # Sums of points, of v and of the duals, since the last restart.
    cdef double* running_sums
    cdef Py_ssize_t averaged_count
    cdef bint is_averaged
    cdef double* last_prox_input
    cdef double* max_recent_change  # How far each input changed in recent epochs.
    cdef double proximal_scale, min_scale, max_scale
    cdef double proximal_distance  # Σ κ·(w - c)² after the last epoch
    cdef double last_objective
    # The last gap, over the progress of the epoch before it.
    cdef double gap_prediction_factor
    cdef Py_ssize_t certified_epoch, next_restart, scale_decrease_count
    cdef double epoch_progress, restart_progress  # The dual increase plus the distance.

    def __init__(self, Problem problem, column_scales, rng, *stopping_rule):
        Solver.__init__(self, problem, *stopping_rule)
        cdef AscentTask* task = &self.task
        cdef Py_ssize_t c, size = problem.parameter_count, k = problem.n_scores
        self.point = self.allocate(8 * size)
        self.last_prox_input = self.point + 6 * size
        self.max_recent_change = self.point + 7 * size
        self.proximal_center, self.prox_input = self.point + size, self.point + 2 * size
        self.proximal_weights = self.point + 3 * size
        self.inverse_metric = self.point + 4 * size
        self.column_scales = self.point + 5 * size
        cdef Buffer packed = problem.layout.pack(column_scales)
        copy_array(self.column_scales, packed.start, problem.coefficient_count)
        for c in range(k):
            self.column_scales[problem.coefficient_count + c] = 1.0
        self.scores, self.duals = self.allocate_rows(), self.allocate_rows()
        cdef Py_ssize_t last_row = problem.n_rows - 1
        self.window_count = 1 + last_row // (2 * problem.executor.block_rows)
        self.strip_rows = 1 + last_row // (PART_COUNT * self.window_count)
        self.sampler = Sampler("shuffle", PART_COUNT * self.strip_rows, rng)
        self.model = DiagonalProxSolver()
        self.model.initialize(self.penalty, problem.coefficient_count, self.point)
        self.model.prox_input = self.prox_input
        self.model.proximal_weights = self.proximal_weights
        task.data_view, task.loss = problem.executor.data_view[0], problem.loss
        task.target_range = problem.target_range
        task.shift, task.coefficient_count = problem.shift, problem.coefficient_count
        task.sampler = &self.sampler.state
        task.typical_row_size = <Py_ssize_t>(1.25 * problem.row_size)
        task.prox_input = self.prox_input
        task.inverse_metric = self.inverse_metric
        if self.penalty.weights:
            task.thresholds = self.thresholds = self.allocate(size)
        task.duals = self.duals
        task.bounds = self.penalty.bounds
        cdef Py_ssize_t byte_count = pad_size(problem.n_rows)
        task.unchanged_counts = <unsigned char*>self.allocate(byte_count // 8)
        task.scratch = self.allocate(2 * pad_size(k))

    def start(self, x0, intercept0):
        """Begin at the null model, or at (x0, intercept0) if better."""
        cdef Problem problem = self.problem
        cdef RiskOperation risk = problem.make_risk_operation()
        cdef double* sums = self.dual_sums
        copy_array(self.point, problem.null_point.start, problem.parameter_count)
        risk.point = Point(NULL, self.point + problem.coefficient_count)
        problem.evaluate_risk(&risk, sums)
        problem.null_loss, problem.null_dual_square = sums[LOSS], sums[DUAL_SQUARE]
        self.update_incumbent(self.point, sums)
        if x0 is not None:
            self.load_point(self.proximal_center, x0, intercept0)
            risk.point = problem.split_parameters(self.proximal_center)
            problem.evaluate_risk(&risk, sums)
            if self.update_incumbent(self.proximal_center, sums):
                copy_array(self.point, self.proximal_center, problem.parameter_count)
        cdef double weight = problem.get_typical_hessian_weight()
        self.task.typical_hessian_weight = weight
        # At this natural scale, a row's step matches the curvature of its loss.
        self.proximal_scale = weight * problem.row_size / problem.n_rows
        self.max_scale = MAX_SCALE_GROWTH * self.proximal_scale
        cdef double l2_strength = problem.n_rows * self.penalty.l2 / weight
        cdef double squared_norm = problem.get_column_moments()[0].sum()
        cdef double growth = (squared_norm + 1e-300) / l2_strength
        self.proximal_scale *= clamp(growth, 1.0, MAX_INITIAL_GROWTH)

    def set_penalty(self, l2, l1, recession):
        # Until the first evaluation, the last penalty's objective is used.
        self.last_objective = self.objective
        Solver.set_penalty(self, l2, l1, recession)
        self.restart_progress, self.next_restart = INFINITY, MIN_RESTART_PERIOD
        self.epoch_progress, self.certified_epoch = 1e-300, 0
        # The gap closes later for a nonsmooth loss, and if u must be shrunk (no l2).
        self.gap_prediction_factor = (
            1.0 if is_nonsmooth(&self.task.loss) else 0.5 if l2 else 30.0
        )

    cdef void update_proximal_center(self) noexcept nogil:
        """Centre the next epoch's proximal term on the current point."""
        cdef SeparableTerms terms = self.penalty.get_terms(self.model.multiplier)
        cdef Py_ssize_t j, size = self.problem.coefficient_count
        cdef vec v, c, weights, inverse_metric, quadratic, zero = splat(0.0)
        cdef vec threshold = splat(terms.threshold)
        cdef double* thresholds = self.thresholds
        for j from 0 <= j < self.problem.parameter_count by LANES:
            quadratic = splat(terms.quadratic if j < size else 0.0)
            if thresholds and j < size:
                quadratic = self.penalty.load_quadratic_terms(self.model.multiplier, j)
                threshold = self.penalty.load_thresholds(self.model.multiplier, j)
                store(thresholds + j, threshold, LANES)
            c = load(self.point + j, LANES)
            v = load(self.prox_input + j, LANES)
            weights = load(self.proximal_weights + j, LANES)
            v -= weights * load(self.proximal_center + j, LANES)
            weights = splat(self.proximal_scale) * load(self.column_scales + j, LANES)
            weights = positive_part(weights - quadratic)
            inverse_metric = compute_inverse_metric(weights + quadratic, 0.0)
            if j < size:
                v += self.penalty.load_linear_terms(&terms, j)
                inverse_metric = self.screen_coefficients(
                    madd(weights, c, v), inverse_metric, threshold, j
                )
            elif not self.problem.fit_intercept:
                inverse_metric = zero
            store(self.proximal_center + j, c, LANES)
            store(self.proximal_weights + j, weights, LANES)
            store(self.inverse_metric + j, inverse_metric, LANES)
            store(self.prox_input + j, madd(weights, c, v), LANES)
        self.task.threshold = terms.threshold
        self.task.step_flags = HAS_L1 if terms.threshold else 0
        if self.thresholds and terms.threshold:
            self.task.step_flags |= HAS_THRESHOLDS
        self.task.step_flags |= HAS_BOX if self.penalty.is_bounded else 0

    cdef inline vec screen_coefficients(
        self, vec argument, vec inverse_metric, vec threshold, Py_ssize_t j
    ) noexcept nogil:
        """Fix at 0, for this epoch, the coefficients that are likely to remain 0.

        Such coefficients would only shorten the rows' steps.
        """
        cdef vec zero = splat(0.0), limit = splat(SCREENING_FRACTION) * threshold
        cdef vec change = vec_abs(argument - load(self.last_prox_input + j, LANES))
        change = vec_max(
            change, splat(CHANGE_DECAY) * load(self.max_recent_change + j, LANES)
        )
        store(self.last_prox_input + j, argument, LANES)
        store(self.max_recent_change + j, change, LANES)
        if self.iterations < SCREENING_START:
            return inverse_metric
        argument = vec_abs(argument) + splat(CHANGE_MARGIN) * change
        return select_less(argument, limit, zero, inverse_metric)

    cdef int solve_prox(self) except -1 nogil:
        cdef SeparableTerms terms = self.penalty.get_terms(self.model.multiplier)
        cdef Py_ssize_t j, size = self.problem.coefficient_count
        cdef vec step, proximal_distance = splat(0.0)
        for j from 0 <= j < size * (self.penalty.constraint != NO_CONSTRAINT) by LANES:
            step = self.penalty.load_linear_terms(&terms, j)
            store(self.prox_input + j, load(self.prox_input + j, LANES) - step, LANES)
        self.model.solve(1e-17 * self.problem.null_loss)
        for j in range(size, self.problem.parameter_count):
            self.point[j] = self.prox_input[j] * self.inverse_metric[j]
        for j from 0 <= j < self.problem.parameter_count by LANES:
            step = load(self.point + j, LANES) - load(self.proximal_center + j, LANES)
            proximal_distance = madd(
                load(self.proximal_weights + j, LANES) * step, step, proximal_distance
            )
        self.proximal_distance = reduce_sum(proximal_distance)
        return 0

    cdef Py_ssize_t select_active_rows(self, Py_ssize_t window) noexcept nogil:
        """List a window's rows; those whose u is unchanged are visited less often."""
        cdef int64_t* order = self.sampler.state.order
        cdef Py_ssize_t i, part, strip, start, stop, count = 0, n = self.problem.n_rows
        cdef const unsigned char* unchanged_counts = self.task.unchanged_counts
        cdef Py_ssize_t period
        cdef bint has_weight
        cdef Block block
        for part in range(PART_COUNT):
            # In a fixed order, the same rows would always take an epoch's first move.
            strip = window + generate_index(self.window_count, self.epoch_key, part)
            strip = part * self.window_count + strip % self.window_count
            start = strip * self.strip_rows
            stop = min(start + self.strip_rows, n)
            if self.problem.executor.is_io_bound and start < stop:
                block = Block(&self.task.data_view, start, stop, self.task.scratch)
                self.problem.kernels.read_pages(&block)
            for i in range(start, stop):
                order[count] = i
                # The period between visits doubles up to 8 epochs.
                period = 1 << min(unchanged_counts[i] >> 1, 3)
                has_weight = get_relative_weight(&self.task.data_view, i) > 0.0
                count += has_weight & ((self.iterations + i) & (period - 1) == 0)
        return count

    cdef run_epoch(self):
        cdef AscentTask* task = &self.task
        cdef Py_ssize_t window, remaining
        cdef Py_ssize_t slice_size = 1 + <Py_ssize_t>(
            SLICE_ENTRIES / (self.problem.n_scores * self.problem.row_size)
        )
        with nogil:
            self.update_proximal_center()
        task.dual_increase = task.dual_residual = 0.0
        self.epoch_key = ~task.sampler.key
        for window in range(self.window_count):
            with nogil:
                remaining = self.select_active_rows(window)
                task.sampler.key += 0x632BE59BD9B4E019ULL  # A new key for each window.
                restart_sampler(task.sampler, max(1, remaining))
            while remaining:
                PyErr_CheckSignals()
                task.step_count = min(remaining, slice_size)
                remaining -= task.step_count
                with nogil:
                    self.problem.kernels.run_ascent(task)
        with nogil:
            self.solve_prox()
        self.iterations += 1

    def finalize_certificate(self):
        """Compute the best available lower bound, when the run ends early."""
        if self.certified_epoch < self.iterations:
            self.certify_point()

    cdef double certify_point(self) except? -1:
        cdef double* point = self.point
        cdef double gap = self.certify_pair(point, self.duals, self.model.multiplier)
        cdef double value = self.dual_sums[LOSS] + self.penalty.compute_value(point)
        self.certified_epoch, self.scale_decrease_count = self.iterations, 0
        if not value - self.objective <= DIVERGENCE_GAP_FRACTION * self.get_gap():
            # The point diverged, so restart from the incumbent with a larger κ.
            self.proximal_scale = min(4 * self.proximal_scale, self.max_scale)
            self.min_scale = self.proximal_scale
            if isfinite(self.objective):
                copy_array(self.point, self.incumbent, self.problem.parameter_count)
        return gap

    def iterate(self, Py_ssize_t max_iterations):
        """Run epochs until the gap is likely to be small enough, and measure it."""
        cdef double epoch_progress, predicted_gap, tolerance = self.get_gap_tolerance()
        # The gain over the null model is not yet known.
        if self.iterations == 0 and not self.reference_objective:
            tolerance = 0.5 * self.tol * (self.last_objective or self.problem.null_loss)
        cdef Py_ssize_t period = min(12 + self.iterations, MAX_CERTIFICATE_PERIOD)
        cdef Py_ssize_t due_epoch = self.iterations + period
        while True:
            self.run_epoch()
            # An epoch gains about what was left before it, so extrapolate by one.
            epoch_progress = self.task.dual_increase + self.proximal_distance
            predicted_gap = min(1.0, epoch_progress / self.epoch_progress)
            predicted_gap *= epoch_progress
            self.epoch_progress = epoch_progress
            self.update_proximal_scale()
            if self.is_averaged:  # Averaging loses sparsity, which an epoch restores.
                self.is_averaged = False
                if self.iterations < max_iterations:
                    continue
            if (
                not predicted_gap * self.gap_prediction_factor > tolerance
                or self.iterations >= min(max_iterations, due_epoch)
                or self.scale_decrease_count == MAX_SCALE_DECREASES
            ):
                break
        self.gap_prediction_factor = min(self.certify_point(), self.get_gap())
        self.gap_prediction_factor /= max(predicted_gap, 1e-300)
        self.finished = (
            self.has_converged()
            or self.has_stalled(MAX_STALLED_EPOCHS + 2 * self.progress_iteration)
            or self.iterations >= MAX_EPOCHS
            or not isfinite(epoch_progress)
        )

    cdef add_to_running_sums(self):
        cdef Py_ssize_t j, size = self.problem.parameter_count
        cdef Py_ssize_t k = self.problem.n_scores
        cdef Py_ssize_t dual_count = pad_size(self.problem.n_rows) * k
        if self.iterations <= AVERAGING_START:
            return
        if self.running_sums == NULL:
            self.running_sums = self.allocate(2 * size + dual_count)
        if self.averaged_count == 0:
            clear_array(self.running_sums, 2 * size + dual_count)
        self.averaged_count += 1
        for j in range(size):
            self.running_sums[j] += self.point[j]
            self.running_sums[size + j] += (
                self.prox_input[j] - self.proximal_weights[j] * self.proximal_center[j]
            )
        add_multiple(self.running_sums + 2 * size, 1.0, self.duals, 0, dual_count)

    cdef void restart_from_average(self) noexcept:
        """Restart from the average if the point oscillates, as on a nonsmooth loss."""
        cdef Py_ssize_t j, size = self.problem.parameter_count
        cdef double fraction = 1.0 / max(1, self.averaged_count)
        cdef double progress = self.epoch_progress / self.restart_progress
        if self.averaged_count and progress > OSCILLATION_PROGRESS:
            for j in range(size):
                self.proximal_center[j] = fraction * self.running_sums[j]
                self.point[j] = self.proximal_center[j]
                self.prox_input[j] = fraction * self.running_sums[size + j]
                self.prox_input[j] += self.proximal_weights[j] * self.proximal_center[j]
            for j in range(self.problem.n_rows * self.problem.n_scores):
                self.duals[j] = fraction * self.running_sums[2 * size + j]
            self.is_averaged = True
        self.min_scale *= MIN_SCALE_DECAY
        self.restart_progress, self.averaged_count = self.epoch_progress, 0
        cdef Py_ssize_t period = max(MIN_RESTART_PERIOD, self.iterations // 7)
        self.next_restart = self.iterations + period

    cdef update_proximal_scale(self):
        """Raise κ if the dual lags behind the point; lower it if κ limits progress."""
        cdef double dual_increase = self.task.dual_increase
        self.add_to_running_sums()
        if self.iterations >= self.next_restart:
            self.restart_from_average()
            return
        if dual_increase > MAX_INCREASE_RATIO * self.proximal_distance > 0.0:
            self.proximal_scale = min(2 * self.proximal_scale, self.max_scale)
        elif self.proximal_scale > self.min_scale and self.proximal_distance > max(
            dual_increase, RESIDUAL_FRACTION * self.task.dual_residual
        ):
            self.proximal_scale = max(0.5 * self.proximal_scale, self.min_scale)
            self.scale_decrease_count += 1
