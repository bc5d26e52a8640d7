# Table 2 of the paper: the plain pyramid, on the same three levels.
_BASE_: ../DOTA/efpn_X_101_32x8d.yaml
MODEL:
  EFPN:
    MBDB: False
    ATTENTION: False
    BOTTOM_UP: False
OUTPUT_DIR: output/ablations/fpn
