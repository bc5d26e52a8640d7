# The model that comes with the package: the lite recipe on a mix of datasets, with more variety and a longer schedule.
_BASE_: Base-EFPN-lite.yaml
DATASETS:
  TRAIN: [builtin]
  TEST: [builtin]
MODEL:
  AERIAL_HEADS:
    LABEL_OFFSET: False  # the mix shifts each dataset's labels onto their objects
SOLVER:
  MAX_ITER: 20000
EFPN:
  CROPS:
    ZOOM: [1.0, 1.0]  # the mix has a range for each dataset
  AUGMENT:
    COLOR: 0.4
    TINT: 0.4
    GREYING: 0.12
    BLUR: 0.15
    BAND_SHUFFLE: 0.1
    GREY_INVERSION: 0.0
  TEST:
    SCALES: [1.0, 0.4]
    FITTED_SCALES: [1.0, 0.4]  # so each answers only for its own sizes
OUTPUT_DIR: output/builtin
