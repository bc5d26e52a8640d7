# The model that comes with the package: the lite recipe on a mix of datasets, with more variety and a longer schedule.
_BASE_: Base-EFPN-lite.yaml
DATASETS:
  TRAIN: [builtin]
  TEST: [builtin]
MODEL:
  WEIGHTS: timm/resnet34.a1_in1k
  BACKBONE:
    FREEZE_AT: 1
  RESNETS:
    DEPTH: 34
  ROI_BOX_HEAD:
    FC_DIM: 320  # which keeps the file under 25 MB
  AERIAL_HEADS:
    LABEL_OFFSET: False  # the mix shifts each dataset's labels onto their objects
DATALOADER:
  NUM_WORKERS: 0  # each core has a rank
SOLVER:
  IMS_PER_BATCH: 8
  REFERENCE_WORLD_SIZE: 0  # the same batch and rate on any number of ranks
  BASE_LR: 0.0012
  WARMUP_ITERS: 200
  MAX_ITER: 6000
  CHECKPOINT_PERIOD: 500
EFPN:
  RESOLUTION: [0.3, 2.0]  # metres. The training images have no georeference to say so
  UPRIGHT_CLASSES: [airplane, storage-tank, baseball-diamond]  # too few of their labels have an angle
  TILES:
    OVERLAP: 96  # a larger object on a seam is whole at a coarser scale, or is joined from its pieces
  CROPS:
    ZOOM: [1.4, 1.4]  # the finest scale. The mix has a range for each dataset
  AUGMENT:
    COLOR: 0.4
    TINT: 0.4
    GREYING: 0.12
    BLUR: 0.15
    BAND_SHUFFLE: 0.1
    GREY_INVERSION: 0.0
  TEST:
    ENLARGING: 3.0  # or a car in imagery of 0.5 m is smaller than it can find
    SCALES: [1.4, 0.6, 0.25]
    FITTED_SCALES: [1.4, 0.6, 0.25]  # so each answers only for its own sizes. The Makefile's export sets others
    INT8: False  # the export calibrates it, on the weights as it rounds them
OUTPUT_DIR: output/builtin
