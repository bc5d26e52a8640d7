"""Pixels, read window by window as 8-bit RGB."""
