"""Reading and writing: volumes, DICOM series, sinograms, geometry files and pictures. Nothing here imports torch."""
