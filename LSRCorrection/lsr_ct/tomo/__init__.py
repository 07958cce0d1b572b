"""Geometry and projectors.

Vocabulary: a *shape* counts pixels and a *size* is in millimetres. An *image* is `[slice, row, column]` of attenuation
relative to water (air 0, water 1). A *sinogram* is `[slice, view, bin]` in millimetres of water.
"""
