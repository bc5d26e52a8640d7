_BASE_: ../Base-EFPN-lite.yaml
DATASETS:
  TRAIN: [dota_v1.5_train]
  TEST: [dota_v1.5_val]
OUTPUT_DIR: output/dota_lite
