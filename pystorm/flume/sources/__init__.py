"""Flume's sources. Each is imported from its own module, so an agent loads only those it has."""
