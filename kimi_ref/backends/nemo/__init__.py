"""NVIDIA's NeMo Automodel, a trainer, in an environment of its own."""
