"""Applies `relabel`, `retire` and `drop-field` to a stored model, each in one commit."""
