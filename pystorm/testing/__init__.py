"""Runs a topology inside a test."""

from pystorm.testing.runner import Result, run

__all__ = ["Result", "run"]
