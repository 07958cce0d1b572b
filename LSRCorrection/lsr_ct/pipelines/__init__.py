"""Batching, progress and records of a correction. The methods themselves are in `metal` and `truncation`."""
