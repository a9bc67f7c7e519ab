"""The implementations that stream-nb is compared with. Each consumer is a separate process."""
