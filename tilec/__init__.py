"""A tile-level GEMM and attention kernel compiler."""
