# Guided Anchoring in place of fixed anchors.
_BASE_: efpn_X_101_32x8d.yaml
MODEL:
  PROPOSAL_GENERATOR:
    NAME: GuidedAnchoringRPN
  ROI_HEADS:
    IOU_THRESHOLDS: [0.6]
EFPN:
  SOLVER:
    MAX_GRADIENT_NORM: 35.0
OUTPUT_DIR: output/dota_x101_guided
