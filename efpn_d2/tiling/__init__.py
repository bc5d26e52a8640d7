"""Cutting scenes into tiles and merging the results: arrays in, arrays out."""
