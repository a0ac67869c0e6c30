"""Flume's Avro RPC, with no I/O: frames, the binary encoding, and both ends of a call."""
