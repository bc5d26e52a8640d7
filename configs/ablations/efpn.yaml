# Table 2 of the paper: all three additions.
_BASE_: ../DOTA/efpn_X_101_32x8d.yaml
MODEL:
  EFPN:
    MBDB: True
    ATTENTION: True
    BOTTOM_UP: True
OUTPUT_DIR: output/ablations/efpn
