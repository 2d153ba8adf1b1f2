"""Layouts of shared tiles and fragments."""
