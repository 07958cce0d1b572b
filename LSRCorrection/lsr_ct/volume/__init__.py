"""Volumes, their grey values and their slices. Nothing here imports torch."""
