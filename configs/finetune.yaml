# Adapts a trained model to your own images, in a few minutes on a CPU. Ten labelled images are enough to begin.
# The network is that of MODEL.WEIGHTS, which may also be one of your own runs or model files.
_BASE_: Base-EFPN-lite.yaml
MODEL:
  WEIGHTS: builtin
SOLVER:
  BASE_LR: 0.0005
  WARMUP_ITERS: 30
EFPN:
  SOLVER:
    BASE_STEPS: 500
OUTPUT_DIR: output/finetuned
