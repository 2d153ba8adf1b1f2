"""Rewrites of the tile program that come before any choice of instruction or layout."""
