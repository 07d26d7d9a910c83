"""Inputs that reach each mechanism, and which mechanisms a run left idle."""
