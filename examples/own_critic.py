"""Write your own critic: a Huber loss, and a slow copy of V to bootstrap on. Any rule takes it."""

import optax

import fiac_jax as fj


class SteadyCritic(fj.StateCritic):
    follow: float = 0.2

    def init(self, key, agent, trajectory):
        params = super().init(key, agent, trajectory)
        return {"online": params, "slow": params}

    def predict(self, params, agent, trajectory, rows=None):
        online = super().predict(params["online"], agent, trajectory, rows)
        slow = super().predict(params["slow"], agent, trajectory, rows)
        return fj.Prediction(value=online.value, next_value=slow.next_value)

    def loss(self, prediction, target):
        return optax.huber_loss(prediction.value, target)

    def refresh(self, params):
        slow = optax.incremental_update(params["online"], params["slow"], self.follow)
        return {**params, "slow": slow}


agent = fj.ppo(critic=SteadyCritic(), gamma=0.9)
run = fj.train(agent, fj.make_env("HazardGrid"), steps=20_000, seeds=4)
print(fj.iqm(run.final("exact_return")))
