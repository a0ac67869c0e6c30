"""Transactional queues between sources and sinks."""
