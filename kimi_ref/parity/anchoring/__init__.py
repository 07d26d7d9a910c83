"""Runs the golden model and its twins anchored to a dump, and hands each stage to the judge."""
