"""Local replicas of a stored model: loading, following the changelog, and preparing commits."""
