"""vLLM. `backend` runs here, and the rest in the engine's Python."""
