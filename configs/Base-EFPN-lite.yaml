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
  AERIAL_HEADS:
    ROI_CANONICAL_SIZE: 96
    MIN_OBJECTNESS: 0.01  # so the limits below can suit crowded tiles and cost sparse ones nothing
  RPN:
    IOU_THRESHOLDS: [0.3, 0.6]
    PRE_NMS_TOPK_TRAIN: 200
    POST_NMS_TOPK_TRAIN: 300
    PRE_NMS_TOPK_TEST: 6000
    POST_NMS_TOPK_TEST: 4000
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 64
    SCORE_THRESH_TEST: 0.02
  ROI_BOX_HEAD:
    FC_DIM: 512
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
  MAX_ITER: 4500
  CHECKPOINT_PERIOD: 1000
EFPN:
  ORIENTED: auto  # as the training labels are
  CROPS:
    SIZE: 256
    ZOOM: []  # around the finest test scale
  TEST:
    SCALES: []  # fitted to the sizes of the training objects
  AUGMENT:
    QUARTER_TURNS: True
    ROTATION: 0.5
    COLOR: 0.2
  SOLVER:
    OPTIMIZER: AdamW
    TRUNK_LR_FACTOR: 0.4
    MAX_GRADIENT_NORM: 10.0
    AVERAGE_DECAY: 0.998
SEED: 0
