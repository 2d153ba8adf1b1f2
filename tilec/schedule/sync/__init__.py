"""Waits, barriers and fences, placed last from what each statement accesses."""
