"""Facts about GPUs, as data."""
