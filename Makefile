# Each target sets itself up: in the active virtual environment, or else in .venv.
ENV := $(or $(VIRTUAL_ENV),$(if $(filter-out base,$(CONDA_DEFAULT_ENV)),$(CONDA_PREFIX)),.venv)
PYTHON := "$(ENV)/bin/python"
CXX_FILES := $(shell find csrc tests -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.hpp')
BUILD_INPUTS := $(filter csrc/%,$(CXX_FILES)) $(wildcard build_support/*.py third_party/*.txt) \
	setup.py pyproject.toml grouped_gemm/runtime/constants.py
# One stamp for each environment and set of build options.
STAMP := build/installed-$(firstword $(shell \
	echo "$(ENV) $(GROUPED_GEMM_TARGET) $(TORCH_CUDA_ARCH_LIST)" \
	$(if $(VIRTUAL_ENV),$$(date -r "$(ENV)/pyvenv.cfg")) | cksum))

.PHONY: bench test quick stress lint docs install dist clean

bench: install
	$(PYTHON) examples/train.py
	$(PYTHON) -m grouped_gemm.bench $(ARGS)

test: install
	$(PYTHON) -m pytest $(ARGS)

quick: lint
	$(PYTHON) -m pytest -n auto -m "not gpu" tests/ops_test.py tests/structure_test.py \
		tests/functional tests/plan tests/runtime $(ARGS)

stress: install
	$(PYTHON) -m pytest tests/stress/*_stress.py $(ARGS)

lint: install
	$(PYTHON) -m pip install --quiet -r .ci/lint.txt
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	"$(ENV)/bin/clang-format" --dry-run --Werror $(CXX_FILES)
	$(PYTHON) -m mypy

docs: $(filter .venv/pyvenv.cfg,$(ENV)/pyvenv.cfg)
	$(PYTHON) -m pip install --quiet -r .ci/docs.txt
	$(PYTHON) -m mkdocs build

install: $(STAMP)

$(STAMP): $(BUILD_INPUTS) $(filter .venv/pyvenv.cfg,$(ENV)/pyvenv.cfg)
	$(PYTHON) -m pip --version || $(PYTHON) -m ensurepip
	$(PYTHON) -m pip install --editable ".[test]"
	mkdir -p build && rm -f build/installed-* && touch $@

dist: $(filter .venv/pyvenv.cfg,$(ENV)/pyvenv.cfg)
	PATH="$(abspath $(ENV))/bin:$$PATH" .ci/dist

.venv/pyvenv.cfg:
	python3 -m venv .venv

clean:
	rm -rf build dist *.egg-info *.so
