"""`doctor`: check that a worker with the provided settings will work."""
