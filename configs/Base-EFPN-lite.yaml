# A small EFPN and a recipe that learns in minutes on a CPU. It departs from the paper.
_BASE_: Base-EFPN.yaml
MODEL:
  WEIGHTS: timm/resnet18.a1_in1k
  BACKBONE:
    FREEZE_AT: 2
  RESNETS:
    DEPTH: 18
    NUM_GROUPS: 1
    WIDTH_PER_GROUP: 64
    RES2_OUT_CHANNELS: 64
  EFPN:
    OUT_CHANNELS: 64
    BRANCH_CHANNELS: 32
    NORM: BN  # GroupNorm's statistics differ between a crop around an object and a whole tile
  AERIAL_HEADS:
    ROI_CANONICAL_SIZE: 96
    REFINE: True
    LABEL_OFFSET: True
    HARD_NEGATIVES: True
    OBJECTNESS_SHARE_TEST: 0.3
    MIN_OBJECTNESS: 0.03  # so the limits below can suit crowded tiles and cost sparse ones nothing
  RPN:
    IOU_THRESHOLDS: [0.3, 0.6]
    LOSS_WEIGHT: 3.0
    PRE_NMS_TOPK_TRAIN: 200
    POST_NMS_TOPK_TRAIN: 300
    PRE_NMS_TOPK_TEST: 13500
    POST_NMS_TOPK_TEST: 9000
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 64
    IOU_THRESHOLDS: [0.35]  # a tiny object's looser proposals must be drawn to it, or they stay as doubles
    POSITIVE_FRACTION: 0.5
    NMS_THRESH_TEST: 0.35
    SCORE_THRESH_TEST: 0.02
  ROI_BOX_HEAD:
    FC_DIM: 512
    POOLER_SAMPLING_RATIO: 1
    CLS_AGNOSTIC_BBOX_REG: True
INPUT:
  MIN_SIZE_TRAIN: [0]  # no resizing
  MIN_SIZE_TEST: 0
DATALOADER:
  NUM_WORKERS: 1
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.05
  WEIGHT_DECAY_BIAS: 0.0
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 100
  MAX_ITER: 0  # fitted to the number of training objects
  CHECKPOINT_PERIOD: 1000
EFPN:
  ORIENTED: auto  # as the training labels are
  CLUSTER_ANCHORS: True
  TILES:
    SIZE: 1536  # in prediction, a pixel costs the same as in a smaller tile, and fewer are seen twice
    BACKGROUND_SHARE: 0.25
  CROPS:
    SIZE: 256
    ZOOM: []  # around the finest test scale
    MOSAIC: 0.75
    BY_OBJECTS: True
  TEST:
    SCALES: []  # fitted to the sizes of the training objects
    DISCOUNT_PARTS: True
  AUGMENT:
    QUARTER_TURNS: True
    ROTATION: 0.5
    UPRIGHT_ANGLE: 15.0
    COLOR: 0.5
    GREY_INVERSION: 0.3
    CHECK_CONTRAST: True
    CHECK_RADAR: True
  SOLVER:
    OPTIMIZER: AdamW
    TRUNK_LR_FACTOR: 0.4
    MAX_GRADIENT_NORM: 10.0
    AVERAGE_DECAY: 0.998
SEED: 0
