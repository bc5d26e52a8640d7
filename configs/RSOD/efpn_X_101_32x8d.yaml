_BASE_: ../Base-EFPN.yaml
DATASETS:
  TRAIN: [rsod_train]
  TEST: [rsod_val]
EFPN:
  TILES:
    SIZE: 2048  # every image is one tile, as in the paper
OUTPUT_DIR: output/rsod_x101
