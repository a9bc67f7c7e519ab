"""File readers: JSON Lines, JSON arrays, CSV, TSV and xlsx, uncompressed or gzipped."""
