CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
# The build that .venv already is; for a new one, cuda if there is a GPU. `make env BUILD=cuda` rebuilds it so.
BUILT := $(patsubst .venv/.ready-%,%,$(firstword $(wildcard .venv/.ready-*)))
BUILD ?= $(or $(BUILT),$(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu))
BIN := .venv/bin
READY := .venv/.ready-$(BUILD)

.PHONY: env demo builtin test test-all lint

env: $(READY)

$(READY): environment.yml setup.cfg
	@test -n "$(CONDA)" || { echo "Detectron2 comes from conda-forge. Install micromamba, mamba or conda" \
	  "(see https://mamba.readthedocs.io), then run make again."; exit 1; }
	rm -rf .venv
	mkdir -p build
	sed 's/- detectron2$$/- detectron2=*=$(BUILD)*/' environment.yml > build/environment.yml
	"$(CONDA)" env create --yes --quiet --prefix "$(CURDIR)/.venv" --file build/environment.yml
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable '.[train,checks]'
	touch $@

demo: $(READY)
	rm -rf output/demo
	$(BIN)/efpn demo --out output/demo

# The model that comes with the package; efpn_d2/shipped/README.md says why the export changes two of its settings.
builtin: $(READY)
	$(BIN)/efpn train --config-file builtin.yaml --resume --num-gpus 2 MODEL.DEVICE cpu
	$(BIN)/efpn export --model output/builtin --out output/builtin/aerial.safetensors --int8 builtin \
	  --set EFPN.TEST.SCALES "[1.3, 0.5, 0.2]" \
	  --set EFPN.TEST.THRESHOLDS "[0.89, 0.78, 0.9, 0.9, 0.9, 0.88, 0.9, 0.89, 0.85, 0.63]"

# Tiny models gain little from threads, so each core runs tests of its own instead.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder

test: $(READY)
	$(PYTEST) -m "not slow"

test-all: $(READY)
	$(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
