"""The batching service example, on tiny models."""

import asyncio
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from dlbridge_serve import Service

SOURCE = Path(__file__).parents[2] / "examples/serve/serve.py"
example = SimpleNamespace(**runpy.run_path(str(SOURCE)))


class Lengths:
    """A model that gives each text's length, and that works only while it is open."""

    def __init__(self):
        self.batches, self.results = [], []
        self.is_busy, self.is_open = asyncio.Event(), asyncio.Event()

    async def __call__(self, texts):
        self.batches.append(texts)
        self.is_busy.set()
        await self.is_open.wait()
        if "bad" in texts:
            raise KeyError("bad")
        self.results.append(torch.tensor([[len(text)] for text in texts]))
        return self.results[-1]


async def queue_up(requests, queue_size=100):
    """Tasks for requests that wait behind one which keeps the model busy."""
    model = Lengths()
    service = Service(model, batch_size=4, queue_size=queue_size)
    first = asyncio.create_task(service.embed(["first"]))
    await model.is_busy.wait()
    tasks = [asyncio.create_task(service.embed(texts)) for texts in requests]
    while service.queued() < min(len(tasks), queue_size):
        await asyncio.sleep(0.001)
    return service, model, [first, *tasks]


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 30))


def test_each_caller_gets_its_rows_of_one_batch_without_a_copy():
    async def main():
        _, model, tasks = await queue_up([["a"], ["bb", "ccc"], ["dddd"]])
        model.is_open.set()
        _, *answers = await asyncio.gather(*tasks)
        assert [rows.tolist() for rows in answers] == [[[1]], [[2], [3]], [[4]]]
        batch = model.results[1]
        assert [rows.data_ptr() for rows in answers] == [batch[i].data_ptr() for i in (0, 1, 3)]

    run(main())


def test_a_bad_request_fails_alone_and_a_caller_that_leaves_is_dropped():
    async def main():
        _, model, tasks = await queue_up([["a"], ["leaves"], ["bad"], ["bb"], ["ccc"]])
        tasks.pop(2).cancel()
        await asyncio.sleep(0.1)
        model.is_open.set()
        _, a, bad, bb, ccc = await asyncio.gather(*tasks, return_exceptions=True)
        assert (a.item(), repr(bad), bb.item(), ccc.item()) == (1, "KeyError('bad')", 2, 3)
        assert model.batches[1] == ["a", "bad", "bb", "ccc"]

    run(main())


def test_a_full_queue_pushes_back():
    async def main():
        service, model, tasks = await queue_up([["x" * n] for n in range(10)], queue_size=2)
        await asyncio.sleep(0.02)
        assert service.queued() == 2 and not any(task.done() for task in tasks)
        model.is_open.set()
        assert torch.cat(await asyncio.gather(*tasks)).ravel().tolist() == [5, *range(10)]

    run(main())


def test_mistakes_are_errors():
    with pytest.raises(ValueError, match="must be positive"):
        Service(len, batch_size=0)
    service = Service(lambda texts: torch.zeros(3, 2))
    with pytest.raises(ValueError, match="at least one text"):
        run(service.embed([]))
    with pytest.raises(ValueError, match=r"shape \[3, 2\] for 1 texts"):
        run(service.embed(["a"]))


@pytest.mark.parametrize("service", [Service, example.AsyncioService])
def test_the_scripts_check_and_load_pass(service):
    table = torch.randn(128, 8)

    def model(texts):
        if max(map(len, texts)) > 512:
            raise ValueError("too long")
        return torch.stack([table[list(text.encode())].mean(0) for text in texts])

    assert run(example.check(service, model)) == 0
    throughput, p99 = run(example.load(service, model, 200))
    assert throughput > 0 and p99 > 0
