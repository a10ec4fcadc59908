import jax
import numpy as np
import pytest

import fiac_jax as fj
from tests.helpers import train


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_the_lessons_numbers():
    lab = fj.Lab()
    sound, faulty = lab.probe(0, "right"), lab.probe(0, "right", offset=5)
    assert (sound.target, sound.delta, faulty.target, faulty.delta) == pytest.approx(
        (-1, -1, 3.5, 3.5)
    )
    assert sound.actor_ascent[0, 1] < 0 < faulty.actor_ascent[0, 1]
    lab.values = [2, 4, 0, 0, 0, 99, 0, 0, 99]
    receipt = lab.probe(0, 1)
    assert (receipt.target, receipt.delta) == pytest.approx((2.6, 0.6))
    assert [lab.probe(cell, "right", offset=5).target for cell in (7, 4)] == [10, -10]
    at_the_limit = lab.probe(0, "right", t=23)
    assert at_the_limit.cut_off and at_the_limit.target == pytest.approx(2.6)
    assert lab.evaluate() == pytest.approx(
        (0.2322361089, 0.5864345151, 0.1813293759, -8.1835693124)
    )
    assert lab.greedy() == ([0] * 25, "cut off", -24)


@pytest.mark.parametrize("offset", [0, 5])
def test_ten_thousand_updates_equal_a_numpy_loop(offset):
    lab = fj.Lab(seed=19, bootstrap_offset=offset)
    logits, values, cell, t = np.zeros((9, 4)), np.zeros(9), 0, 0
    for receipt in lab.run(10_000):
        row, column = np.clip(
            np.add(divmod(cell, 3), [(-1, 0), (0, 1), (1, 0), (0, -1)][receipt.action]), 0, 2
        )
        successor = 3 * row + column
        reward, terminal = {8: 10, 5: -10}.get(successor, -1), successor in (5, 8)
        cut_off = t == 23 and not terminal
        assert receipt[:7] == (t, cell, receipt.action, reward, successor, terminal, cut_off)
        delta = reward + 0.9 * (not terminal) * (values[successor] + offset) - values[cell]
        probs = np.exp(logits[cell]) / np.exp(logits[cell]).sum()
        assert abs(receipt.delta - delta) < 2e-3 and np.abs(receipt.probs - probs).max() < 1e-3
        logits[cell] += 0.1 * 0.9**t * delta * (np.eye(4)[receipt.action] - probs)
        values[cell] += 0.2 * delta
        cell, t = (0, 0) if terminal or cut_off else (successor, t + 1)
    np.testing.assert_allclose(lab.logits, logits, atol=1e-3)
    np.testing.assert_allclose(lab.values, values, atol=1e-3)


def test_sound_runs_find_the_goal_and_faulty_ones_avoid_it():
    run = train(fj.one_step_ac(), "HazardGrid", 5000, seeds=12, grid={"bootstrap_offset": [0, 5]})
    for seed in run.seeds:
        sound, faulty = (
            fj.evaluate_exact(
                run.env, run.policy(seed, bootstrap_offset=x).probs(np.arange(9)), 0.9, 24
            )
            for x in (0, 5)
        )
        assert sound.discounted_return > 4.5 and faulty.discounted_return == pytest.approx(
            -9.2, abs=0.02
        )
    lab = fj.Lab(seed=7, bootstrap_offset=5)
    lab.run(5000)
    assert lab.values[0] == pytest.approx(35, abs=0.5)
    np.testing.assert_allclose(
        lab.probs, run.policy(7, bootstrap_offset=5).probs(np.arange(9)), atol=1e-4
    )


def test_looking_changes_nothing():
    lab, twin = fj.Lab(), fj.Lab()
    receipts = []
    for _ in range(30):
        receipts.append(lab.step())
        lab.probe(3, "down", offset=5), lab.greedy(), lab.evaluate(), lab.check_gradients()
    assert_same(receipts, twin.run(30))
    assert_same((lab.state, lab.settings), (twin.state, twin.settings))


def test_finite_differences_can_pass_and_fail():
    lab = fj.Lab()
    receipt = next(r for r in lab.run(100)[50:] if r.t > 2 and abs(r.delta) > 0.1)
    check = lab.check_gradients(receipt)
    assert max(check.actor_error, check.critic_error) < 1e-5
    wrong = receipt._replace(
        actor_ascent=-receipt.actor_ascent, critic_gradient=2 * receipt.critic_gradient
    )
    check = lab.check_gradients(wrong)
    assert min(check.actor_error, check.critic_error) > 1e-3


def test_a_capture_continues_bit_for_bit_with_its_settings():
    lab = fj.Lab(learning_rate=0.3)
    lab.run(37)
    assert lab.capture(2).provenance == "practice"
    first = lab.run(300)
    lab.configure(learning_rate=0.01, bootstrap_offset=5)
    lab.restore(2)
    assert lab.transitions == 37
    assert_same(lab.run(300), first)


def test_bad_input():
    lab = fj.Lab()
    for call, message in [
        (lambda: lab.probe(8, 0), "terminal"),
        (lambda: lab.probe(0, "rihgt"), "did you mean right"),
        (lambda: lab.probe(0, 4), "action"),
        (lambda: lab.capture(3), "slot"),
        (lambda: lab.restore(0), "empty"),
        (lambda: lab.run(0), "transitions"),
        (lambda: lab.check_gradients(), "step"),
        (lambda: fj.Lab(rollout=5), "unknown setting"),
    ]:
        with pytest.raises(fj.InputError, match=message):
            call()
