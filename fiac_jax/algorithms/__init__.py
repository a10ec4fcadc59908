"""The agent, its losses, its update, and the presets."""
