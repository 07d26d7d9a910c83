"""Why a tap failed: the known mistake that reproduces it, and the shape of its error."""
