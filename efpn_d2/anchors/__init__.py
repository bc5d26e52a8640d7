"""Anchors clustered from the training boxes."""
