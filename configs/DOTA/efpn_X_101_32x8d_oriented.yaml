# DOTA's Task 1. The paper has no oriented model, so this is its recipe with our oriented head.
_BASE_: efpn_X_101_32x8d.yaml
EFPN:
  ORIENTED: True
  AUGMENT:
    QUARTER_TURNS: True
OUTPUT_DIR: output/dota_x101_oriented
