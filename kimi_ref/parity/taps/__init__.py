"""The table of taps, a run's inputs, and tracing the golden model one unit at a time."""
