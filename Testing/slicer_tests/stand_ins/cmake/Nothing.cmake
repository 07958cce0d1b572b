# Stands for the parts of Slicer's build that staging does not need.
