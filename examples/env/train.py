"""Teaches a linear policy to balance poles, from episodes that a DataLoader's workers play."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from dlbridge_env import CartPoles
from gymnasium.utils.env_checker import check_env
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

Policy = Callable[[Any], Any]


def teacher(observation: Any) -> Any:
    return np.clip(observation @ np.float32([0.3, 0.5, 6.0, 1.0]), -1, 1)


def play(env: CartPoles, policy: Policy, seed: int) -> Iterator[tuple[Any, Any, float]]:
    """Each observation of an episode, with the action that was taken and its reward."""
    (observation, _), is_over = env.reset(seed=seed), False
    while not is_over:
        action = policy(observation)
        following, reward, have_fallen, is_late, _ = env.step(action)
        yield observation, action, reward
        observation, is_over = following, have_fallen or is_late


class Lessons(CartPoles, IterableDataset):
    """The Rust class as a dataset. Each worker gets a copy, and plays an episode of its own."""

    def __iter__(self) -> Iterator[tuple[Any, Any, float]]:
        worker = get_worker_info()
        return play(self, teacher, seed=worker.id if worker else 0)


def score(policy: Policy) -> float:
    """For how many steps a pole stands, on average."""
    return sum(reward for *_, reward in play(CartPoles(), policy, seed=100))


def train(workers: int = 2) -> Policy:
    steps = list(DataLoader(Lessons(count=32, horizon=50), batch_size=None, num_workers=workers))
    observations, actions = (torch.cat([step[part] for step in steps]) for part in (0, 1))
    weights = torch.linalg.lstsq(observations, actions[:, None]).solution[:, 0]
    return lambda observation: torch.from_numpy(observation) @ weights


if __name__ == "__main__":
    import gymnasium

    check_env(gymnasium.make("CartPoles-v0").unwrapped)
    print("The environment passes Gymnasium's checker.")
    print(f"Left alone, a pole stands for {score(lambda x: np.zeros(len(x))):.0f} steps of 200.")
    print(f"With the learnt policy, it stands for {score(train()):.0f}.")
