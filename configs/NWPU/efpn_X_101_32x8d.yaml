_BASE_: ../Base-EFPN.yaml
DATASETS:
  TRAIN: [nwpu_train]
  TEST: [nwpu_val]
MODEL:
  ANCHOR_GENERATOR:  # from `efpn anchors` on nwpu_train
    SIZES: [[40.5, 52.9], [76.7, 106.9], [187.5, 375.1]]
    ASPECT_RATIOS: [[0.423, 0.715, 1.03, 1.73]]
EFPN:
  TILES:
    SIZE: 2048  # every image is one tile, as in the paper
OUTPUT_DIR: output/nwpu_x101
