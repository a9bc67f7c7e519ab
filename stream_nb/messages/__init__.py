"""Message codecs: decode Kafka messages into batches, and encode predictions as JSON."""
