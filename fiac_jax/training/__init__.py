"""Training many seeds and settings at once, and what comes of it."""
