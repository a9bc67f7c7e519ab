"""Predictions from a stored model, outside a worker: the Python API that `serve` is built on."""
