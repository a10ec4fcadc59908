"""Agents: their parts, their update, and the presets that put the parts together."""
