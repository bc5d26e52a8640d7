# `make env` builds .venv from this file, and adds the CPU or CUDA build of Detectron2.
name: efpn_d2
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.13
  - detectron2
  - pytorch>=2.6
  - torchvision
  - numpy
  - pillow
  - shapely>=2.1
  - rasterio
  - pyogrio
  - httpx
  - libgdal-jp2openjpeg  # JPEG 2000
  - py-opencv=*=headless*  # for Detectron2's Visualizer and RandomRotation
  - scikit-learn
  - pycocotools
  - safetensors
  - huggingface_hub
  - matplotlib-base
  - rich
  - tensorboard
  - pip
  - setuptools
  # Checks
  - pytest
  - hypothesis
  - ruff
  - mypy
  - types-pyyaml
  - timm
