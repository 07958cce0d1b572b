"""Circular cone-beam scans with a flat panel.

*Projections* are `[row, view, bin]`, so each detector row is a fan's sinogram. A row's *height* is where its rays pass
the axis of rotation, in mm from the source's plane. A point's *depth* is its distance from the source along the central
ray.
"""
