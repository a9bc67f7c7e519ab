"""The record store: what is retained for each id, and its stored format. No I/O."""
