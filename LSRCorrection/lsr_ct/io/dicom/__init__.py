"""DICOM series in and out, through pydicom. SimpleITK's GDCM decodes compressed pixels."""
