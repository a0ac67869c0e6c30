"""The data path's decisions, with no I/O: callers bring the events and the time."""
