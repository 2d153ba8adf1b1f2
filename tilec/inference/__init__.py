"""Gives every fragment, parallel loop and shared tile its layout."""
