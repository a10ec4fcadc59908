"""Torsos, encoders, action distributions and normalisers."""
