"""SGLang's own scheduler and models. Only `backend` runs here; the rest runs in its environment."""
