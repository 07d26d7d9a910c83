"""Running the golden model from outside: its rows, its graph of units, its taps, and edits."""
