"""Pure-functional environments, and exact dynamic programming for the finite ones."""
