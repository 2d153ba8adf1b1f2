"""Decides when each operation runs, in which warps, and where its tiles lie."""
