"""Kernels as folders that outlive their program and this release. docs/export.md describes the format."""
