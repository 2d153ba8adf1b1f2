"""Results leave for global memory by TMA."""
