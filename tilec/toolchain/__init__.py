"""Finding and running nvcc, behind a cache."""
