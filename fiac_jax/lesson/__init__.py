"""The one-step actor-critic on the hazard grid, laid open."""
