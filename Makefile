# Each target installs what it needs, and says so. docs/building.md has the details.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= In two sentences, what does a water turbine do?
HEADRACE_CUDA ?= AUTO
FUZZ_SECONDS ?= 60
FUZZ_OPTIMIZE ?= -O1
PRESET ?= dev
VENV ?= .venv

BUILD := build/$(PRESET)
PIP := $(VENV)/bin/python -m pip --disable-pip-version-check
CONFIGURE = cmake --preset $(PRESET) --log-level=NOTICE -DHEADRACE_CUDA=$(HEADRACE_CUDA) \
	-DPython_EXECUTABLE="$(abspath $(VENV))/bin/python"

export MODEL PROMPT HEADRACE_CUDA
.NOTPARALLEL:
.PHONY: run build test test-programs lint fuzz wheel gpu-tests clean toolchain venv

run: build
	$(VENV)/bin/headrace run "$$MODEL" -p "$$PROMPT" -n 200
	@echo "Next, try: $(VENV)/bin/headrace chat $$MODEL"

build: toolchain venv
	$(CONFIGURE)
	cmake --build $(BUILD) --target headrace_python

test: test-programs $(VENV)/test.stamp
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --parallel $$(nproc)
	$(VENV)/bin/python -m pytest --numprocesses=$$(nproc) --maxprocesses=8 --dist=loadfile
	scripts/test-examples $(BUILD)

test-programs: toolchain venv
	@scripts/apt-install libgtest-dev libgmock-dev librapidcheck-dev
	$(CONFIGURE) -DHEADRACE_TESTS=ON
	cmake --build $(BUILD)

lint: toolchain venv $(VENV)/lint.stamp
	@scripts/apt-install libgtest-dev libgmock-dev librapidcheck-dev clang-22 clang-format-22 clang-tidy-22 shellcheck
	$(CONFIGURE) -DHEADRACE_TESTS=ON
	$(VENV)/bin/python scripts/lint.py $(BUILD)

fuzz: toolchain
	@scripts/apt-install clang-22 libclang-rt-22-dev
	cmake --preset fuzz --log-level=NOTICE -DCMAKE_CXX_FLAGS_RELEASE='$(FUZZ_OPTIMIZE) -g1'
	cmake --build build/fuzz --target $(patsubst tests/fuzz/%.cpp,%,$(wildcard tests/fuzz/*_fuzz.cpp))
	scripts/fuzz build/fuzz $(FUZZ_SECONDS)

wheel: toolchain
	@scripts/make-venv build/wheel-venv 12
	build/wheel-venv/bin/python -m pip wheel --verbose --no-deps --wheel-dir dist .

gpu-tests: HEADRACE_CUDA := ON
gpu-tests: test-programs
	rm -rf dist/gpu-tests
	cmake --install $(BUILD) --component tests --strip --prefix dist/gpu-tests

clean:
	rm -rf build dist .venv

toolchain:
	@scripts/apt-install g++ cmake ninja-build ca-certificates libfmt-dev nlohmann-json3-dev libhwy-dev

# The environment gets the command and the dependencies from pip, but imports the package from the build
# folder. So the C++ is built once, and incrementally, for the command and the tests alike.
venv: $(VENV)/venv.stamp
	@$(VENV)/bin/python -c 'import site, sys; print(sys.argv[1], file=open(site.getsitepackages()[0] + "/headrace.pth", "w"))' \
		"$(abspath $(BUILD))/python"

WITHOUT_PACKAGE := $(addprefix --config-settings=,wheel.cmake=false wheel.py-api=py3 'wheel.exclude=headrace/**')

$(VENV)/venv.stamp: pyproject.toml
	@scripts/make-venv $(VENV) 10
	@echo "Installing with pip, into $(VENV): nanobind and the dependencies in pyproject.toml"
	@$(PIP) install --quiet 'nanobind>=3,<4'
	@$(PIP) install --quiet $(WITHOUT_PACKAGE) .
	@touch $@

$(VENV)/test.stamp $(VENV)/lint.stamp: $(VENV)/%.stamp: $(VENV)/venv.stamp
	@echo "Installing with pip, into $(VENV): the $* tools in pyproject.toml"
	@$(PIP) install --quiet $(WITHOUT_PACKAGE) '.[$*]'
	@touch $@
