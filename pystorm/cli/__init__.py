"""The pystorm command."""
