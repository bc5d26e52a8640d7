_BASE_: ../Base-EFPN.yaml
DATASETS:
  TRAIN: [dota_v1.5_train]
  TEST: [dota_v1.5_val]
MODEL:
  RPN:
    POST_NMS_TOPK_TEST: 6000  # the paper's 2,000 is fewer than the cars in a crowded tile
SOLVER:
  MAX_ITER: 180000
  STEPS: [140000, 160000]
EFPN:
  TEST:
    SCALES: [1.0, 0.5]
OUTPUT_DIR: output/dota_x101
