"""Kafka clients. No other package imports confluent-kafka's consumer, producer or admin client."""
