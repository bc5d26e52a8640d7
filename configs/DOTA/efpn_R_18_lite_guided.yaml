# Guided Anchoring in place of fixed anchors.
_BASE_: efpn_R_18_lite.yaml
MODEL:
  PROPOSAL_GENERATOR:
    NAME: GuidedAnchoringRPN
OUTPUT_DIR: output/dota_lite_guided
