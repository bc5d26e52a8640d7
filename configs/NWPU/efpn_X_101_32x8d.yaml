_BASE_: ../Base-EFPN.yaml
DATASETS:
  TRAIN: [nwpu_train]
  TEST: [nwpu_val]
EFPN:
  TILES:
    SIZE: 2048  # every image is one tile, as in the paper
OUTPUT_DIR: output/nwpu_x101
