"""Write your own objective: PPO with a KL penalty in place of clipping. Then sweep its weight."""

import jax.numpy as jnp
from flax import struct

import fiac_jax as fj


class KLPenalty(struct.PyTreeNode):
    beta: float = 1.0

    def __call__(self, distribution, batch: fj.Batch):
        ratio = jnp.exp(distribution.log_prob(batch.action) - batch.log_prob)
        kl = batch.distribution.kl(distribution)
        return self.beta * kl - ratio * batch.advantage, {"kl": kl}


agent = fj.ppo(actor_loss=KLPenalty(), gamma=0.9)
run = fj.train(agent, fj.make_env("HazardGrid"), 20_000, seeds=4, grid={"beta": [0.3, 3.0]})
print(fj.iqm(run.final("exact_return")), fj.iqm(run.metrics["kl"].mean("step")))
