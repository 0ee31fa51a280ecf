# Each target makes its own virtual environment under .venv/.
# CVXPY, glum and Vowpal Wabbit have no build after this version.
PINNED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(PINNED_PYTHON)
# For the baselines in the `legacy` dependency group. If empty, the race leaves them out.
LEGACY_PYTHON ?= PYENV_VERSION=3.12 python3.12
# An Rscript with glmnet installed. If empty, the race leaves glmnet out.
RSCRIPT ?=
VERSIONS ?= newest
# pip compiles no bytecode, so Python must keep that of the modules in use.
unexport PYTHONDONTWRITEBYTECODE
SOURCES := setup.py pyproject.toml $(wildcard csrc/*.h) \
	$(shell find fastsgd -name '*.pyx' -o -name '*.pxd' -o -name '*.pxi')
CYTHON_FILES := $(filter %.pyx %.pxd %.pxi,$(SOURCES))

# The tests of `sanitize-quick`, and those that run under emulation.
SOLVER := tests/solvers/test_minimize_known_answers.py \
	$(addprefix tests/solvers/test_minimize.py::test_minimize_supports_,any_class_count \
	every_isa_storage_and_dtype multiple_blocks_and_threads)
EMULATED := $(SOLVER) $(patsubst %,tests/%.py,test_losses core/test_recurrence \
	util/test_serialization stream/test_stream)
QUICK := $(EMULATED) $(patsubst %,tests/%.py,test_invalid_input test_oracle \
	core/test_subgradient_and_coordinate data/test_input_formats)

.PHONY: demo test test-arm test-windows sanitize sanitize-quick lint bench race wheel \
	test-wheel clean
.PRECIOUS: .venv/%/pyvenv.cfg .venv/%/installed

.venv/%/pyvenv.cfg: .python-version
	@echo "Creating the virtual environment $(@D)"
	$(PYTHON) -m venv --clear $(abspath $(@D))

# The demo also runs on a later Python. In the checkout, pyenv offers only the pinned one.
ifeq ($(origin PYTHON),file)
.venv/demo/pyvenv.cfg: PYTHON = \
	$(if $(shell $(PINNED_PYTHON) --version 2>/dev/null),$(PINNED_PYTHON),cd / && python3)
endif

.venv/%/installed: .venv/%/pyvenv.cfg $(SOURCES)
	@echo "Compiling fastsgd (about a minute) and installing it with the '$*' extra"
	$(@D)/bin/pip install --quiet --no-compile --editable '.[$*]'
	touch $@

# --no-deps keeps the older NumPy that Numba requires.
.venv/bench/installed .venv/race/installed: .venv/%/installed: .venv/%/pyvenv.cfg \
		$(SOURCES)
	@echo "Installing the '$*' dependency group"
	$(@D)/bin/pip install --quiet --no-compile --group $*
	@echo "Compiling fastsgd (about a minute)"
	$(@D)/bin/pip install --quiet --no-deps --editable .
	touch $@

# The pip of Python 3.12 has no --group.
.venv/legacy/installed: pyproject.toml | .venv/race/installed
	@echo "Creating $(@D) and installing the 'legacy' dependency group"
	$(LEGACY_PYTHON) -m venv --without-pip $(@D)
	.venv/race/bin/pip --python $(@D) install --quiet --no-compile --group legacy
	touch $@

demo: .venv/demo/installed
	.venv/demo/bin/python examples/demo.py

# The workers fill the cores, so more threads for OpenBLAS would only spin.
test sanitize sanitize-quick: export OPENBLAS_NUM_THREADS := 1
PARALLEL := -n auto --dist worksteal

test: lint
	.venv/test/bin/pytest -q $(PARALLEL) $(ARGS)

sanitize: .venv/test/installed
	PYTHON=.venv/test/bin/python tools/sanitize $(PARALLEL) $(ARGS)

sanitize-quick: .venv/test/installed
	FASTSGD_BASELINE_ONLY=1 PYTHON=.venv/test/bin/python tools/sanitize $(PARALLEL) \
		$(QUICK) -k 'not long and not wide and not weak' $(ARGS)

.venv/cross/installed: pyproject.toml .venv/cross/pyvenv.cfg
	@echo "Installing the build requirements"
	.venv/cross/bin/python -c 'import tomllib; print(*tomllib.load(open("$<", "rb")) \
		["build-system"]["requires"], sep="\n")' >$@.txt
	.venv/cross/bin/pip install --quiet --requirement $@.txt
	touch $@

test-arm test-windows: .venv/cross/installed
	tools/$@ $(EMULATED) $(ARGS)

lint: .venv/test/installed
	.venv/test/bin/ruff check
	.venv/test/bin/ruff format --check
	PATH=".venv/test/bin:$$PATH" cython-lint $(CYTHON_FILES)
	.venv/test/bin/lint-imports --no-cache
	.venv/test/bin/mypy
	.venv/test/bin/stubtest --mypy-config-file pyproject.toml --ignore-missing-stub \
		$(addprefix fastsgd._core.,cpu data hashing layout sampling sources baseline)

# Pinning OpenBLAS to an older processor would slow the baselines down.
TIMED := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE
RACE := $(patsubst %,bench/test_%.py,solver_comparison paths cross_validation wide)
bench: .venv/bench/installed
	$(TIMED) .venv/bench/bin/pytest bench $(addprefix --ignore=,$(RACE)) \
		--benchmark-columns=min,median,rounds $(ARGS)

race: .venv/race/installed $(if $(LEGACY_PYTHON),.venv/legacy/installed)
	$(TIMED) .venv/race/bin/pytest $(RACE) $(if $(RSCRIPT),--rscript=$(RSCRIPT)) \
		$(if $(LEGACY_PYTHON),--legacy-python=.venv/legacy/bin/python) \
		--benchmark-columns=min,median,rounds $(ARGS)

# `build` makes the sdist, and the wheel from that. Python's own link command may
# write this machine's paths into the modules, so it is replaced.
wheel: export PATH := $(CURDIR)/.venv/wheel/bin:$(PATH)
wheel:
	rm -rf dist build/wheel
	@echo "Creating .venv/wheel and installing the 'wheel' dependency group"
	$(PYTHON) -m venv --clear .venv/wheel
	.venv/wheel/bin/pip install --quiet --group wheel
	LDSHARED="$(CC) -shared" .venv/wheel/bin/python -m build --outdir build/wheel
	.venv/wheel/bin/auditwheel repair --strip --wheel-dir dist build/wheel/*.whl
	.venv/wheel/bin/abi3audit --strict --summary dist/*.whl
	mv build/wheel/*.tar.gz dist

test-wheel:
	PYTHON=$(PYTHON) tools/test-wheel $(VERSIONS)

clean:
	rm -rf .venv build dist fastsgd.egg-info
	find fastsgd -name '*.so' -delete
