"""The reward model: an estimate of each transition's mean reward, from what the agent sees."""
