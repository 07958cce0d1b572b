"""What `slicer-core` lacks of the Slicer application. MRML, its logics and `slicer.util` are the real ones."""
