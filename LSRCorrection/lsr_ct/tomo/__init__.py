"""Geometry, projectors and filters. A *shape* counts pixels and a *size* is in mm. `units` has the other units."""
