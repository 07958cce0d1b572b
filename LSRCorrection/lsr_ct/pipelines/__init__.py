"""Batching, progress and records of a correction."""
