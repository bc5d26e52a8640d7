"""Weight files: reading, writing and loading them into a model."""
