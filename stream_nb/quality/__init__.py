"""Prequential metrics, baselines, calibration and drift detection. No I/O."""
