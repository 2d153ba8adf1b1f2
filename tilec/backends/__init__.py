"""Lowers the scheduled program to the statements of one thread, and prints those as CUDA."""
