"""Lookups in Kafka for ids whose records were evicted: Redis is a cache, and Kafka the archive."""
