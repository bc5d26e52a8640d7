_BASE_: ../Base-EFPN-lite.yaml
DATASETS:
  TRAIN: [nwpu_train]
  TEST: [nwpu_val]
OUTPUT_DIR: output/nwpu_lite
