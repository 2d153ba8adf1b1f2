"""Where things lie: shared memory, tensor memory, registers and tensor maps."""
