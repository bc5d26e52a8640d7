CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
# The build that .venv already is; for a new one, cuda if there is a GPU. `make env BUILD=cuda` rebuilds it so.
BUILT := $(patsubst .venv/.ready-%,%,$(firstword $(wildcard .venv/.ready-*)))
BUILD ?= $(or $(BUILT),$(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu))
BIN := .venv/bin
READY := .venv/.ready-$(BUILD)

.PHONY: env demo test lint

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

# Tiny models gain little from threads, so each core runs tests of its own instead.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
