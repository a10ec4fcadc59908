"""Environments written elsewhere, as tasks: a user's own `Env`, and gymnax's."""
