"""The stage that refines upright proposals: into rectangles at any angle, or into better upright boxes."""
