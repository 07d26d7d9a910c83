"""`config.json` in each of its dialects, read and written."""
