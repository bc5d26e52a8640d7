# What `efpn demo` trains on its synthetic scenes, from scratch.
_BASE_: Base-EFPN-lite.yaml
MODEL:
  WEIGHTS: ""
  BACKBONE:
    FREEZE_AT: 0
  RESNETS:
    NORM: BN
  EFPN:
    OUT_CHANNELS: 32
    BRANCH_CHANNELS: 16
  ROI_BOX_HEAD:
    FC_DIM: 256
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.002
  WARMUP_ITERS: 30
  MAX_ITER: 700
EFPN:
  TILES:
    SIZE: 512
    OVERLAP: 128
  CROPS:
    SIZE: 192
    ZOOM: [0.85, 1.2]
  TEST:
    SCALES: [1.0]
  SOLVER:
    TRUNK_LR_FACTOR: 1.0
