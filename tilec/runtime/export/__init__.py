"""Kernels as folders that outlive their program and this release. manifest.py describes the format."""
