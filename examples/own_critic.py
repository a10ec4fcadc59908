"""Write your own critic: a Huber loss, and a slow copy of V to bootstrap on. It logs V too."""

import optax

import fiac_jax as fj


class SteadyCritic(fj.StateCritic):
    follow: float = 0.2

    def init(self, key, network, trajectory):
        params = super().init(key, network, trajectory)
        return {"online": params, "slow": params}

    def predict(self, params, network, trajectory, memory):
        online = super().predict(params["online"], network, trajectory, memory)
        slow = super().predict(params["slow"], network, trajectory, memory)
        return online._replace(next_value=slow.next_value)

    def loss(self, prediction, target):
        return optax.huber_loss(prediction.value, target), {"value": prediction.value}

    def refresh(self, params):
        slow = optax.incremental_update(params["online"], params["slow"], self.follow)
        return {**params, "slow": slow}


agent = fj.ppo(critic=SteadyCritic(), gamma=0.9)
run = fj.train(agent, fj.make_env("HazardGrid"), 20_000, seeds=4, grid={"follow": [0.2, 1.0]})
print(fj.iqm(run.final("exact_return")))
