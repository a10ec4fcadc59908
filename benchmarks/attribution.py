"""Why the future helps on noisy FrozenLake: less noise, a useful bias, or a lucky collapse?

Each agent trains at the study's tuned settings and is audited early and at the end. At the same
frozen policy, its score term is set against the one that raw noisy returns would give.
"""

import functools

import jax
import numpy as np

import fiac_jax as fj
from benchmarks import study
from benchmarks.protocol import print_table
from benchmarks.records import Results, is_stale
from fiac_jax.algorithms.state import init_model
from fiac_jax.auditing.exact import audit_exactly

TASK = "noisy FrozenLake"
AUDITED_SEEDS = 6
MEASURES = {
    "exact_return": "exact return",
    "one_action": "share of the commonest action",
    "variance_ratio": "variance ÷ that of raw returns",
    "relative_bias": "critic's bias ÷ exact gradient",
    "cosine": "cosine with the exact gradient",
}


def examine(run, seed):
    agent, env, model = run.member(seed)
    own = audit_exactly(agent, env, model, episodes=2048, seed=0)
    raw_agent = fj.a2c(lam=1.0, baseline=False, episodic=True)
    unused_critic = jax.jit(init_model)(raw_agent, env, jax.random.key(0)).params.critic
    raw_model = model.replace(params=model.params._replace(critic=unused_critic))
    raw = audit_exactly(raw_agent, env, raw_model, episodes=2048, seed=0)
    visits = own.critic.weight.sum(axis=-1)
    gradient = own.gradient
    return {
        "exact_return": float(run.metrics["exact_return"].sel(seed=seed)[-1]),
        "one_action": float((visits @ run.policy(seed).probs(np.arange(env.num_states))).max()),
        "variance_ratio": gradient.variance.value / raw.gradient.variance.value,
        "relative_bias": (max(gradient.critic_squared_bias.value, 0) / gradient.squared_norm)
        ** 0.5,
        "cosine": gradient.cosine.value,
        "biased": gradient.critic_is_biased,
    }


def agent_for(label):
    if label in study.UNTUNED:
        return study.UNTUNED[label]
    settings = study.tuned(Results("study"), TASK, label)["settings"]
    return study.published(TASK)[label].replace(**settings)


def measure(agent, task, share):
    steps = int(share * task.budget) * (task.cap if agent.episodic else 1)
    run = fj.train(agent, task.env, steps, AUDITED_SEEDS, progress=False)
    return {"seeds": [examine(run, seed) for seed in run.seeds]}


def main():
    results, rows = Results("attribution"), []
    for label in ("FIAC", "Q-TD-AC", "A2C", "factored_fiac"):
        given = {"agent": agent_for(label), "task": study.TASKS[TASK]}
        for stage, share in (("early", 0.1), ("final", 1.0)):
            run = functools.partial(measure, share=share, **given)
            record = results.get(f"{label}, {stage}", run, share=share, **given)
            seeds, stage = record["seeds"], stage + "†" * is_stale(record)
            medians = (f"{np.median([seed[name] for seed in seeds]):.2g}" for name in MEASURES)
            rows.append([label, stage, *medians, sum(seed["biased"] for seed in seeds)])
    print_table(["agent", "stage", *MEASURES.values(), f"biased, of {AUDITED_SEEDS}"], rows)
    env = study.TASKS[TASK].env
    constant = [
        fj.evaluate_exact(env, np.tile(row, (64, 1))).discounted_return for row in np.eye(4)
    ]
    print(f"Always taking one action returns at best {max(constant):.3f}.")


if __name__ == "__main__":
    main()
