_BASE_: ../Base-EFPN-lite.yaml
DATASETS:
  TRAIN: [rsod_train]
  TEST: [rsod_val]
OUTPUT_DIR: output/rsod_lite
