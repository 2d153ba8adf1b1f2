"""Why a kernel is slow: its estimated time, what it loses, the machine code of its loops, and its timeline."""
