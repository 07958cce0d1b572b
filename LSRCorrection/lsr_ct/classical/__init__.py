"""Corrections that use nothing learned. Each completes a batch of sinograms and keeps the measured rays."""
