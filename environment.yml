# `make env` builds .venv from this file, and adds the CPU or CUDA build of Detectron2.
# These are the compiled libraries, which then share one GDAL and one OpenMP. The rest come from setup.cfg.
name: efpn_d2
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.13,<3.15  # the newest that Detectron2 is built for; ONNX Runtime has no build for 3.15
  - detectron2
  - pytorch>=2.9,<2.16  # which dropped the torch.jit.script that Detectron2 calls
  - torchvision
  - numpy
  - pillow
  - shapely>=2.1
  - rasterio>=1.5
  - pyogrio>=0.12
  - libgdal-jp2openjpeg  # JPEG 2000
  - py-opencv=*=headless*  # for Detectron2's Visualizer and RandomRotation
  - scikit-learn
  - pycocotools
  - matplotlib-base
  - pip
  - setuptools
