# Table 2 of the paper: with the augmented bottom-up pathway.
_BASE_: ../DOTA/efpn_X_101_32x8d.yaml
MODEL:
  EFPN:
    MBDB: False
    ATTENTION: False
    BOTTOM_UP: True
OUTPUT_DIR: output/ablations/fpn_abup
