"""Decides which topologies run, and where."""
