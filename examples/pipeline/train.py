"""A Rust input pipeline feeds a torch training loop, and is timed beside tf.data."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from dlbridge import Spec, py_func
from dlbridge_pipeline import Pipeline, next_batch

FEATURES, BATCH_SIZE, WORKERS, PREFETCH = 64, 64, 2, 2
OUTPUTS = [Spec("float32", (FEATURES,)), Spec("int64", ())]
DIRECTION = np.random.default_rng(0).standard_normal(FEATURES)


def records(count: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(1)
    for _ in range(count):
        yield np.frombuffer(rng.bytes(FEATURES), np.uint8)


def decode(record: np.ndarray) -> tuple[np.ndarray, np.int64]:
    features = record.astype(np.float32) / 127.5 - 1
    return features, np.int64(features @ DIRECTION > 0)


def batches(
    source: Iterator[Any], function: Callable[..., Any] = decode
) -> Iterator[list[torch.Tensor]]:
    operation = py_func(function, OUTPUTS)
    pipeline = Pipeline(source.__next__, operation, BATCH_SIZE, WORKERS, PREFETCH)
    return iter(partial(next_batch, pipeline), None)


def tf_batches(count: int) -> Iterable[Any]:
    import tensorflow as tf

    signature = tf.TensorSpec((FEATURES,), tf.uint8)
    return (
        tf.data.Dataset.from_generator(partial(records, count), output_signature=signature)
        .map(lambda x: tf.numpy_function(decode, [x], [tf.float32, tf.int64]), WORKERS)
        .batch(BATCH_SIZE)
        .prefetch(PREFETCH)
    )


def train(data: Iterable[list[torch.Tensor]]) -> list[float]:
    """Fits a linear classifier, and returns the loss of each step."""
    torch.manual_seed(0)
    model = torch.nn.Linear(FEATURES, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for features, labels in data:
        loss = torch.nn.functional.cross_entropy(model(features), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def items_per_second(make: Callable[[int], Iterable[Any]], count: int = 20_000) -> float:
    best = float("inf")
    for _ in range(3):
        data, start = make(count), time.perf_counter()
        assert sum(len(labels) for _, labels in data) == count
        best = min(best, time.perf_counter() - start)
    return count / best


def main() -> None:
    torch.set_num_threads(1)
    losses = train(batches(records(20_000)))
    print(f"{len(losses)} steps; the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
    ours, theirs = items_per_second(lambda n: batches(records(n))), items_per_second(tf_batches)
    print(f"dlbridge {ours:9,.0f} items/s ({ours / theirs:.1f}x)")
    print(f"tf.data  {theirs:9,.0f} items/s")


if __name__ == "__main__":
    main()
