"""Flume's sinks, which are also ordinary bolts."""
