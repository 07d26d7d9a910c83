"""What the graph runtimes share: finding an artifact's graphs, and knowing what to feed them."""
