"""The streaming pipeline between Kafka and Redis. Start reading at `streams.pipeline.pipeline`."""
