"""Prometheus metrics, health probes and logging."""
