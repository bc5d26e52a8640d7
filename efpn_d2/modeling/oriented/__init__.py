"""The stages that turn upright proposals into rectangles at any angle."""
