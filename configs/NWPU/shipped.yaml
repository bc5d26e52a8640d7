# The plain model with Guided Anchoring, more variety and a longer schedule. ../builtin.yaml is the built-in model.
_BASE_: efpn_R_18_plain.yaml
MODEL:
  AERIAL_HEADS:
    MIN_OBJECTNESS: 0.0
    CROWD_OBJECTNESS: 0.9
  GUIDED_ANCHORING:
    LOCATION_THRESHOLD: 0.01
  PROPOSAL_GENERATOR:
    NAME: GuidedAnchoringRPN
  RPN:
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TEST: 1000
SOLVER:
  MAX_ITER: 7500
EFPN:
  RESOLUTION: [0.6, 2.0]  # metres. The training images have no georeference to say so
  TILES:
    BACKGROUND_SHARE: 0.15
  CROPS:
    ZOOM: [0.42, 1.2]
  AUGMENT:
    COLOR: 0.35
    BAND_SHUFFLE: 0.2
  TEST:
    SCALES: [0.7]
OUTPUT_DIR: output/nwpu_shipped
