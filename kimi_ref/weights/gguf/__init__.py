"""GGUF, the format of llama.cpp. Reading it needs the `gguf` package, and no engine."""
