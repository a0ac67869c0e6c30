"""Keeps one host's workers in line with their assignments."""
