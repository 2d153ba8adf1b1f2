"""Shares a tile's main loop among several blocks, where whole tiles would leave SMs idle."""
