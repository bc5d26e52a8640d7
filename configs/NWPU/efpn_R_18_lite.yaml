_BASE_: ../Base-EFPN-lite.yaml
DATASETS:
  TRAIN: [nwpu_train]
  TEST: [nwpu_val]
MODEL:
  ANCHOR_GENERATOR:  # from `efpn anchors` on nwpu_train
    SIZES: [[20.2, 29.7], [35.0, 42.3], [62.9, 132.5]]
    ASPECT_RATIOS: [[0.605, 1.01, 1.71]]
EFPN:
  # No object here is tiny, so shrunken scenes give more context for the same work.
  CROPS:
    ZOOM: [0.5, 1.0]
  TEST:
    SCALES: [0.7]
OUTPUT_DIR: output/nwpu_lite
