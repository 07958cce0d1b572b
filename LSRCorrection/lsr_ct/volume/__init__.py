"""Volumes, their grey values and their files. Nothing here imports torch."""
