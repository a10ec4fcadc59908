"""Trajectories, the rollout, the λ-return, and statistics over seeds."""
