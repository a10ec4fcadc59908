"""V, F, the features of the future, and the reward model."""
