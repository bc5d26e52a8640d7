"""Config keys, and loading them safely."""
