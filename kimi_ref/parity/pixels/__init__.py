"""Judges a backend's preprocessing against the original pictures."""
