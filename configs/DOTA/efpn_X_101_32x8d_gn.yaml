# GroupNorm in the trunk too. It takes only the convolutions from the pretrained weights.
_BASE_: efpn_X_101_32x8d.yaml
MODEL:
  BACKBONE:
    FREEZE_AT: 0
  RESNETS:
    NORM: GN
OUTPUT_DIR: output/dota_x101_gn
