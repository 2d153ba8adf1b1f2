"""Calls with JAX arrays."""
