# Guided Anchoring in place of fixed anchors.
_BASE_: efpn_R_18_lite.yaml
MODEL:
  GUIDED_ANCHORING:
    LOCATION_THRESHOLD: 0.03  # a short schedule leaves much of the background near the usual 0.01
  PROPOSAL_GENERATOR:
    NAME: GuidedAnchoringRPN
OUTPUT_DIR: output/nwpu_lite_guided
