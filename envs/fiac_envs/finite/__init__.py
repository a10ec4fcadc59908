"""Finite MDPs: their tables, the built-in ones, and exact dynamic programming."""
