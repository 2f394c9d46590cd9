"""The Gymnasium environment that is written in Rust alone."""

import copy
import pickle
import runpy
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from dlbridge_env import CartPoles
from gymnasium.utils.env_checker import check_env, data_equivalence
from torch.utils.data import DataLoader

SOURCE = Path(__file__).parents[2] / "examples/env/train.py"
example = SimpleNamespace(**runpy.run_path(str(SOURCE)))


@pytest.mark.filterwarnings("error")
def test_gymnasiums_checker_has_no_complaint():
    check_env(CartPoles(3), skip_render_check=True)
    check_env(gymnasium.make("CartPoles-v0", count=5).unwrapped)


def test_each_cart_moves_as_gymnasiums_own_does():
    ours, theirs = CartPoles(2), gymnasium.make("CartPole-v1").unwrapped
    theirs.reset()
    theirs.state = ours.reset(seed=1)[0][1].astype(float)
    has_fallen, steps = False, 0
    while not has_fallen:
        right = steps % 3 > 0
        observation, *_, info = ours.step([0, 1 if right else -1])
        expected, _, has_fallen, *_ = theirs.step(int(right))
        np.testing.assert_allclose(observation[1], expected, atol=1e-5)
        assert info["standing"][1] != has_fallen
        steps += 1
    assert steps > 5


@pytest.mark.parametrize("again", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_from_the_middle_of_an_episode_goes_on_alike(again):
    def go_on(env):
        steps = [env.step(env.action_space.sample()) for _ in range(3)]
        return steps, env.reset()

    env = CartPoles(4, horizon=5)
    env.reset(seed=7)
    env.step(env.action_space.sample()), env.step(env.action_space.sample())
    twin = again(env)
    ours, theirs = go_on(env), go_on(twin)
    assert data_equivalence(ours, theirs, exact=True)
    assert [is_late for *_, is_late, _ in theirs[0]] == [False, False, True]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")
def test_a_dataloaders_workers_each_play_their_own_episode():
    lessons = example.Lessons(count=3, horizon=4)
    loaded = [step[0] for step in DataLoader(lessons, batch_size=None, num_workers=2)]
    for worker in 0, 1:
        played = [step[0] for step in example.play(CartPoles(3, 4), example.teacher, worker)]
        assert np.array_equal(torch.stack(loaded[worker::2]), played)


def test_the_learnt_policy_balances_the_poles():
    assert example.score(lambda x: np.zeros(len(x))) < 100 < 190 < example.score(example.train(0))


def test_misuse_is_an_error():
    env = CartPoles(2)
    with pytest.raises(RuntimeError, match=r"call reset\(\) first"):
        env.step([0, 0])
    env.reset()
    for action in [0], [0, np.nan]:
        with pytest.raises(ValueError, match="must be 2 numbers"):
            env.step(action)
    with pytest.raises(ValueError, match="another count of carts"):
        CartPoles(3).__setstate__(env.__getstate__())
