"""The worker: the pipeline from Kafka to Redis, and its recovery."""
