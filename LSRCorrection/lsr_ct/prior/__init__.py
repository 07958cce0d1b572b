"""The generative model of uncorrupted slices, and its files."""
