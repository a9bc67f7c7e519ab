"""Fault injection on real servers. These tests verify the guarantees in docs/guarantees.md."""
