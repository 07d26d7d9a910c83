"""Traces, the judge, diagnosis and reports."""
