# Table 2 of the paper: with the attention pathway.
_BASE_: ../DOTA/efpn_X_101_32x8d.yaml
MODEL:
  EFPN:
    MBDB: False
    ATTENTION: True
    BOTTOM_UP: False
OUTPUT_DIR: output/ablations/fpn_ap
