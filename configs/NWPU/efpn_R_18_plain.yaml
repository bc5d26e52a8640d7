# The lite model with the paper's GroupNorm, shared MBDB branches and single box head, on plain crops.
# efpn_R_18_lite.yaml is more accurate.
_BASE_: efpn_R_18_lite.yaml
MODEL:
  EFPN:
    BRANCH_CHANNELS: 0
    NORM: GN
  AERIAL_HEADS:
    REFINE: False
    LABEL_OFFSET: False
    HARD_NEGATIVES: False
    OBJECTNESS_SHARE_TEST: 0.0
    MIN_OBJECTNESS: 0.01
  RPN:
    LOSS_WEIGHT: 1.0
  ROI_HEADS:
    IOU_THRESHOLDS: [0.5]
    POSITIVE_FRACTION: 0.25
    NMS_THRESH_TEST: 0.5
  ROI_BOX_HEAD:
    POOLER_SAMPLING_RATIO: 2
SOLVER:
  MAX_ITER: 4500
EFPN:
  CLUSTER_ANCHORS: False
  TILES:
    BACKGROUND_SHARE: 0.1
  CROPS:
    MOSAIC: 0.0
    BY_OBJECTS: False
  TEST:
    DISCOUNT_PARTS: False
  AUGMENT:
    UPRIGHT_ANGLE: 45.0
    COLOR: 0.2
    GREY_INVERSION: 0.0
OUTPUT_DIR: output/nwpu_plain
