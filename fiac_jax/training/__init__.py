"""Training many seeds and settings: grids, placement, the loop and checkpoints."""
