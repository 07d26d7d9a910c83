"""Does the judge find what is wrong, and only that? Run `python -m benchmarks.detection`."""
