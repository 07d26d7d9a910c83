"""What serving engines share. `backend` and `process` run here, the rest in the engine's Python.

That rest imports only torch, NumPy and safetensors, keeps to Python 3.10, and never imports the
golden model.
"""
