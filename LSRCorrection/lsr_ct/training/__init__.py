"""Training a prior from a folder of clean scans."""
