"""Networks. Nothing here knows of files."""
