"""Chooses the instruction of each GEMM, and finds the methods open to each copy."""
