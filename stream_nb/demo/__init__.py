"""The demo: its embedded services, its message streams and its scenarios."""
