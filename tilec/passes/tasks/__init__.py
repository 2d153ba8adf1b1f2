"""Gives the warpgroups of a block different statements to run, where sharing each one would make them wait."""
