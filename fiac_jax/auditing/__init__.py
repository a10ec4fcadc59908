"""Checking a critic and its policy gradient against dynamic programming."""
