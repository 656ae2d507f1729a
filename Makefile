PYTHON ?= python3
VENV ?= .venv
# A host whose driver is too old for CUDA 13 needs EXTRAS=cuda12.
EXTRAS ?= $(if $(shell command -v nvidia-smi),cuda13)
# Outside the checkout: it takes 11 GB.
SGLANG_VENV ?= $(HOME)/.cache/triptych/sglang-env
JOBS ?= 2
DEVICE ?= cuda:0
AIPERF_VENV ?= $(HOME)/.cache/triptych/aiperf-env
BIN := $(VENV)/bin
PYTEST := PATH="$(CURDIR)/.tools/bin:$$PATH" OMP_NUM_THREADS=1 $(BIN)/pytest -n $(JOBS) --dist loadgroup
comma := ,

# The container images. docs/guides/deployment.md explains these.
BUILDER ?= $(if $(shell command -v docker),docker,buildah)
REGISTRY ?=
TAG ?= latest
image = $(if $(REGISTRY),$(REGISTRY)/)triptych-$(1):$(TAG)
# Only those that are set are passed on, so the defaults stay in the Dockerfiles.
build_args = $(foreach name,$(1),$(if $($(name)),--build-arg $(name)='$($(name))'))

# The services start much faster from .pyc files.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo up test test-system test-exhaustive test-gpu test-gpu-engine test-sglang chaos counts bench-gpu compare lint format stubs install install-sglang tools sdk sdk-python sdk-typescript sdk-go
.PHONY: images image-gateway image-worker image-sglang smoke

demo: install
	$(BIN)/python examples/demo.py

up: install $(if $(filter cuda13,$(EXTRAS)),install-sglang)
	TRIPTYCH_SGLANG_PYTHON=$(SGLANG_VENV)/bin/python $(BIN)/triptych up $(ARGS)

test: install
	$(PYTEST) -m "not system and not exhaustive" $(ARGS)

test-system: install
	$(PYTEST) -m "system and not exhaustive" $(ARGS)

test-exhaustive: install
	$(PYTEST) -m exhaustive $(ARGS)

test-gpu: test-gpu-engine
	TEST_DEVICE=$(DEVICE) $(BIN)/pytest tests/models/test_parity.py \
		tests/gpu/test_bfloat16.py tests/gpu/test_restarts.py tests/gpu/test_contexts.py $(ARGS)

# Needs neither NIXL, CuPy nor a download. On a CPU: make test-gpu-engine DEVICE=emulated
test-gpu-engine: install
	TEST_DEVICE=$(DEVICE) $(BIN)/pytest $(if $(filter emulated,$(DEVICE)),,tests/gpu/test_device.py) \
		tests/runner/test_runners.py tests/runner/test_tower.py tests/runner/test_sampler.py $(ARGS)

test-sglang: install-sglang
	SGLANG_PYTHON=$(SGLANG_VENV)/bin/python $(BIN)/pytest tests/workers/backends $(ARGS)

chaos: install
	SGLANG_PYTHON=$(SGLANG_VENV)/bin/python OMP_NUM_THREADS=1 $(BIN)/python -m tests.chaos $(ARGS)

counts: install
	OMP_NUM_THREADS=1 TRANSFORMERS_VERBOSITY=error TORCH_CPP_LOG_LEVEL=ERROR \
		$(BIN)/python -m benchmarks.counts --jobs $(JOBS) $(ARGS)

bench-gpu: install $(if $(findstring sglang,$(ARGS)),install-sglang)
	TRIPTYCH_SGLANG_PYTHON=$(SGLANG_VENV)/bin/python $(BIN)/python -m benchmarks.gpu $(ARGS)

compare: install $(AIPERF_VENV)/bin/aiperf
	$(BIN)/python benchmarks/compare.py --aiperf $(AIPERF_VENV)/bin/aiperf $(ARGS)

# Its pins clash with ours.
$(AIPERF_VENV)/bin/aiperf: | install
	$(BIN)/uv venv --clear --python $(PYTHON) $(AIPERF_VENV)
	$(BIN)/uv pip install --quiet --python $(AIPERF_VENV) aiperf==0.13.0

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code
	scripts/check_breaking.sh $(BIN)/buf
	$(BIN)/python scripts/generate_stubs.py --check

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/buf format --write

stubs: install
	$(BIN)/python scripts/generate_stubs.py

sdk: sdk-python sdk-typescript sdk-go

sdk-python: install
	rm -rf sdk/python/gen && mkdir -p sdk/python/gen
	$(BIN)/python -m grpc_tools.protoc -Iprotos protos/triptych/v1/*.proto \
		--python_out=sdk/python/gen --pyi_out=sdk/python/gen --grpc_python_out=sdk/python/gen
	touch sdk/python/gen/triptych/__init__.py sdk/python/gen/triptych/v1/__init__.py

sdk-typescript: install
	cd sdk/typescript && npm install --no-audit --no-fund
	$(BIN)/buf generate --template sdk/typescript/buf.gen.yaml

sdk-go: install
	$(BIN)/buf generate --template sdk/go/buf.gen.yaml

images: image-gateway image-worker image-sglang

image-gateway:
	$(BUILDER) build --target gateway --tag $(call image,gateway) \
		$(call build_args,BASE_IMAGE) $(ARGS) .

image-worker:
	$(BUILDER) build --target worker --tag $(call image,worker) \
		$(call build_args,BASE_IMAGE CUDA_MAJOR TORCH_INDEX) $(ARGS) .

image-sglang:
	$(BUILDER) build --target sglang --tag $(call image,sglang) \
		$(call build_args,BASE_IMAGE CUDA_MAJOR TORCH_INDEX SGLANG_EXCLUDES) $(ARGS) .

# It needs only Python's standard library, so a build host installs nothing.
smoke:
	$(PYTHON) -m scripts.smoke --builder $(BUILDER) \
		--gateway-image $(call image,gateway) --worker-image $(call image,worker) $(ARGS)

# The programs that the deployment tests drive.
tools: .tools/bin/grpcurl

.tools/bin/grpcurl:
	micromamba create -y -q -p $(CURDIR)/.tools -c conda-forge \
		docker-compose grpcurl jq kustomize prometheus

install: $(VENV)/.installed$(EXTRAS)

# Each time, since the environment may last have pointed at another checkout.
install-sglang: install
	test -x $(SGLANG_VENV)/bin/python || $(BIN)/uv venv --clear --python $(PYTHON) $(SGLANG_VENV)
	$(BIN)/uv pip install --quiet --python $(SGLANG_VENV) -c constraints-sglang.txt \
		$(if $(EXTRAS),,--excludes tests/workers/backends/gpu-only.txt) \
		-e ".[sglang$(if $(EXTRAS),$(comma)$(EXTRAS))]"

$(VENV)/.installed$(EXTRAS): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e ".[dev$(if $(EXTRAS),$(comma)$(EXTRAS))]"
	touch $@
