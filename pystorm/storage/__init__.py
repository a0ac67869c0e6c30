"""Whole files, written durably."""
