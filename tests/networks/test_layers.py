import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import fiac_jax as fj
from fiac_jax.core.tracing import in_train
from fiac_jax.networks.distributions import Categorical, Gaussian, MultiCategorical
from fiac_jax.networks.network import Actor
from fiac_jax.networks.products import product
from tests.helpers import KEY, assert_close, shaken


@pytest.mark.parametrize("shape", [(2, 9, 7), (9, 3, 7), (9, 7, 2), (9, 2, 2), (9, 7, 6)])
def test_every_form_of_the_product_equals_the_plain_one(shape):
    rng = np.random.default_rng(0)
    x, weights = (np.float32(rng.normal(size=size)) for size in (shape[:2], shape[1:]))
    with in_train(True):
        found, expected = (
            jax.jit(jax.value_and_grad(lambda x, w, f=f: (f(x, w) ** 2).sum(), (0, 1)))(x, weights)
            for f in (product, jnp.matmul)
        )
    assert_close(found, expected)


def test_distributions_match_scipys():
    probs, grid = np.array([0.2, 0.5, 0.0001, 0.2999]), (np.arange(10_000) + 0.5) / 10_000
    categorical = Categorical.of(jnp.log(np.tile(probs, (10_000, 1))) + 3)
    actions = categorical.sample(jnp.asarray(grid))
    np.testing.assert_allclose(np.bincount(actions) / 10_000, probs, atol=2e-4)
    assert_close(
        (categorical.log_prob(actions), categorical.entropy[0]),
        (np.log(probs)[actions], stats.entropy(probs)),
    )
    mean, std, noise = np.array([1.0, -2.0]), np.array([0.5, 3.0]), jnp.array([0.3, -1.0])
    gaussian, expected = (
        Gaussian(jnp.asarray(mean), jnp.log(std)),
        stats.multivariate_normal(mean, std**2),
    )
    action = gaussian.sample(noise)
    found = (action, gaussian.log_prob(action), gaussian.entropy)
    assert_close(found, (mean + std * noise, expected.logpdf(action), expected.entropy()))


def test_divergences_match_independent_sums():
    rng = np.random.default_rng(0)
    p, q = ([rng.dirichlet(np.ones(n)) for n in (3, 4)] for _ in range(2))
    first, second = (MultiCategorical(tuple(Categorical.of(jnp.log(x)) for x in y)) for y in (p, q))
    joint, other = np.outer(*p), np.outer(*q)
    found = (first.kl(second), first.entropy, first.log_prob(jnp.array([2, 1])))
    flat = joint.ravel()
    assert_close(
        found, (stats.entropy(flat, other.ravel()), stats.entropy(flat), np.log(joint[2, 1]))
    )
    near, far = stats.norm(1, 0.5), stats.norm(-1, 2)
    kl = Gaussian(jnp.ones(1), jnp.log(jnp.array([0.5]))).kl(
        Gaussian(-jnp.ones(1), jnp.log(jnp.array([2.0])))
    )
    assert_close(kl, near.expect(lambda x: near.logpdf(x) - far.logpdf(x)))


@pytest.mark.parametrize("allowed", [1, 7])
def test_a_masked_action_has_no_probability_no_gradient_and_is_never_drawn(allowed):
    rng = np.random.default_rng(allowed)
    logits = jnp.asarray(rng.normal(size=(500, 40)), jnp.float32)
    mask = rng.permuted(np.tile(np.arange(40) < allowed, (500, 1)), axis=1)
    policy = Categorical.of(logits).masked(mask)
    expected = np.exp(np.float64(logits)) * mask
    expected /= expected.sum(axis=-1, keepdims=True)
    assert not policy.probs[~mask].any()
    assert_close((policy.probs, policy.entropy), (expected, stats.entropy(expected, axis=-1)))
    edges = np.float32(policy.cumulative / policy.cumulative[:, -1:]).T
    for noise in (0 * edges[0], *edges, *np.nextafter(edges, np.float32(0))):
        action = policy.sample(jnp.minimum(noise, 1 - 2.0**-23))
        assert mask[np.arange(500), action].all()

    def objective(logits):
        new = Categorical.of(2 * logits).masked(mask)
        return (new.log_prob(action) + new.entropy + policy.kl(new)).sum()

    gradient = jax.grad(objective)(logits)
    assert np.isfinite(gradient).all() and not gradient[~mask].any()
    assert gradient.any() == (allowed > 1)


@pytest.mark.parametrize(("shape", "stride"), [((7, 6, 2), 1), ((11, 9, 3), 2), ((6, 5), 1)])
def test_the_cnn_equals_xlas_convolution(shape, stride):
    cnn = fj.CNN((3, 2), width=5, stride=stride)
    images = np.float32(np.random.default_rng(0).normal(size=(4, *shape)))
    params = shaken(jax.jit(cnn.init)(KEY, images))
    *convolutions, last = params["params"].values()
    x = images.reshape(4, *shape[:2], -1)
    for layer in convolutions:
        weights = {**layer, "kernel": layer["kernel"].reshape(3, 3, x.shape[-1], -1)}
        convolve = nn.Conv(len(layer["bias"]), (3, 3), stride, padding="VALID")
        x = nn.relu(convolve.apply({"params": weights}, x))
    expected = nn.relu(nn.Dense(5).apply({"params": last}, x.reshape(4, -1)))
    assert expected.any()
    assert_close(cnn.apply(params, images), expected)


@pytest.mark.parametrize(
    "torso",
    [
        fj.MLP((256, 256)),
        fj.CNN((2,), 3),
        fj.GRU(3, fj.MLP((2,))),
        fj.GRU(3, fj.CNN((2,), 3)),
        nn.LSTMCell(3),
    ],
    ids=lambda torso: type(torso).__name__,
)
def test_jvp_passes_through_every_network(torso):
    actor = Actor(torso, fj.Box(shape=(3, 4)), fj.Discrete(2))
    obs, first = np.float32(np.random.default_rng(0).normal(size=(3, 5, 3, 4))), np.eye(3, 5) > 0
    params = shaken(jax.jit(actor.init)(KEY, None, obs, first), scale=0.1)
    direction = shaken(jax.tree.map(np.zeros_like, params), seed=1, scale=0.1)

    def output(params):
        return actor.apply(params, None, obs, first)[1].log_probs[..., 0].sum()

    slope = jax.jit(lambda: jax.jvp(output, (params,), (direction,))[1])()
    gradient = jax.jit(jax.grad(output))(params)
    assert abs(slope) > 1e-3
    assert_close(slope, sum(jax.tree.leaves(jax.tree.map(jnp.vdot, gradient, direction))), 1e-3)


def test_bad_networks():
    for make, message in [
        (lambda: fj.CNN(16), "channels must be a tuple"),
        (lambda: fj.GRU(0), "width"),
        (lambda: fj.GRU(encoder=fj.GRU()), "no memory"),
        (lambda: fj.init(fj.a2c(network=fj.CNN()), fj.make_env("CartPole-v1"), KEY), "an image"),
    ]:
        with pytest.raises(fj.InputError, match=message):
            make()
