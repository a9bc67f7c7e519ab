"""`evaluate`: score the model on a file, without Kafka or Redis."""
