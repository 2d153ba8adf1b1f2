"""Building kernels, checking their arguments, and running them on a GPU or in the simulator."""
