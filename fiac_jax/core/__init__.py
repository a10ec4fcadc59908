"""Trajectories, the rollout, the λ-return, and how settings are declared."""
