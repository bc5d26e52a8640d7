_BASE_: ../Base-EFPN-lite.yaml
DATASETS:
  TRAIN: [rsod_train]
  TEST: [rsod_val]
EFPN:
  # No object here is tiny, so shrunken scenes give more context for the same work.
  CROPS:
    ZOOM: [0.5, 1.0]
  TEST:
    SCALES: [0.7]
OUTPUT_DIR: output/rsod_lite
