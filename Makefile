# Everything installs into .venv. To use the environment that is already active, pass VENV= (empty).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch

RUN = $(if $(VENV),$(VENV)/bin/python,$(PYTHON))
installed = $(if $(VENV),$(VENV)/.$(1))

.PHONY: demo test lint gpu

demo: $(call installed,base)
	$(RUN) tools/train.py configs/pvc_sparse_demo.py

test: $(call installed,test)
	$(RUN) -m pytest --numprocesses auto --maxprocesses 4

# Checks and times everything on this machine's GPU. BENCH holds further options, such as --data and --baselines.
gpu: $(call installed,test)
	$(RUN) -c "import torch; assert torch.cuda.is_available(), 'there is no GPU, or this torch is built without CUDA'"
	$(RUN) -m sparsefuse doctor
	$(RUN) -m pytest --numprocesses 4
	$(RUN) -m sparsefuse bench --json work_dirs/bench.json --plot work_dirs/bench.png $(BENCH)

lint: $(call installed,lint)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy sparsefuse
	$(if $(VENV),$(VENV)/bin/)lint-imports

$(VENV)/.base: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet $(TORCH)
	$(RUN) -m pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.base
	$(RUN) -m pip install --quiet --editable ".[$*]"
	touch $@
