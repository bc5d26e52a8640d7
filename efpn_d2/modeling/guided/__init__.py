"""Guided Anchoring (Wang et al., CVPR 2019)."""
