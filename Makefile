PYTHON ?= python3
BIN := .venv/bin
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,vllm)
EXTRAS := dev$(GPU)
INSTALL := $(BIN)/uv pip install --python $(BIN)/python

.PHONY: quickstart install tools test test-fast test-slow test-gpu lint

quickstart: .venv/.installed-ui$(GPU)
	$(BIN)/cosmos-ray train grpo/quickstart
	@echo; echo 'Run `. .venv/bin/activate` first, to put cosmos-ray on your PATH.'

install: .venv/.installed-$(EXTRAS)

# openpi-client and lerobot ask for older libraries than they need. lerobot needs Python 3.12.
.venv/.installed-%: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info[:2] in ((3, 11), (3, 12)) or sys.exit("cosmos_ray needs Python 3.11 or 3.12: run make with PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(INSTALL) --compile-bytecode -c constraints.txt -e '.[$*]'
	$(INSTALL) --no-deps -c constraints.txt openpi-client==0.1.2 \
		$(if $(findstring dev,$*)$(findstring groot,$*),'lerobot; python_version >= "3.12"')
	touch $@

tools: install .venv/tools/bin/weed .venv/.libero-assets

.venv/.libero-assets: tests/libero_assets.txt | install
	$(INSTALL) --require-hashes --no-deps -r $<
	touch $@

.venv/tools/bin/weed:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/tools --channel conda-forge \
		seaweedfs=4.18 etcd kubernetes-server=1.34 kubernetes-client=1.34 prometheus

test: test-fast
	$(BIN)/pytest -n 2 --dist loadfile -m 'runs and not ray and not slow and not gpu'
	$(BIN)/pytest -m 'ray and not slow and not gpu'

test-fast: install
	$(BIN)/pytest -n 2 --dist loadfile -m 'not runs and not ray and not slow and not gpu'

test-slow: install
	$(BIN)/pytest -m 'slow and not gpu'

test-gpu: install
	$(BIN)/pytest -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
