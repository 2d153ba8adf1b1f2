"""The CUDA printer."""
