"""Runs and policies, their saved form, statistics and plots."""
