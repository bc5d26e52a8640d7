# The lite recipe with a larger trunk, pyramid, crop and batch, for your own data on a GPU. It has not run on one.
_BASE_: Base-EFPN-lite.yaml
MODEL:
  WEIGHTS: timm/resnet50.a1_in1k
  RESNETS:
    DEPTH: 50
    RES2_OUT_CHANNELS: 256
  EFPN:
    OUT_CHANNELS: 128
    BRANCH_CHANNELS: 64
  RPN:
    PRE_NMS_TOPK_TRAIN: 600
    POST_NMS_TOPK_TRAIN: 800
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 192
  ROI_BOX_HEAD:
    FC_DIM: 1024
DATALOADER:
  NUM_WORKERS: 6
SOLVER:
  IMS_PER_BATCH: 16
  WARMUP_ITERS: 300
EFPN:
  CROPS:
    SIZE: 384
  SOLVER:
    BASE_STEPS: 5000
    TRUNK_LR_FACTOR: 0.2
