# Table 2 of the paper: with MBDB laterals.
_BASE_: ../DOTA/efpn_X_101_32x8d.yaml
MODEL:
  EFPN:
    MBDB: True
    ATTENTION: False
    BOTTOM_UP: False
OUTPUT_DIR: output/ablations/fpn_mbdb
