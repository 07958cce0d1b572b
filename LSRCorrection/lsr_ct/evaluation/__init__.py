"""Measuring LSR and the classical methods on simulated damage to clean scans."""
