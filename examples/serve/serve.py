"""Serves sentence embeddings from a Rust batcher, beside the same batcher in pure asyncio."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from dlbridge_serve import Service

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLIENTS, BATCH_SIZE, QUEUE_SIZE = 64, 32, 256

Model = Callable[[list[str]], torch.Tensor]
Request = tuple[list[str], asyncio.Future[torch.Tensor]]


def embedder(tokenizer: Any, encoder: Any) -> Model:
    """The mean of each text's token vectors, with length 1."""

    @torch.no_grad()
    def embed(texts: list[str]) -> torch.Tensor:
        tokens = tokenizer(texts, padding=True, return_tensors="pt", verbose=False)
        mask = tokens["attention_mask"]
        if mask.shape[1] > encoder.config.max_position_embeddings:
            raise ValueError(f"a text of {mask.shape[1]} tokens is too long")
        vectors = encoder(**tokens).last_hidden_state
        return torch.nn.functional.normalize((vectors * mask[..., None]).sum(1))

    return embed


class AsyncioService:
    """What src/lib.rs does, in Python."""

    def __init__(self, model: Model, batch_size: int, queue_size: int) -> None:
        self.model, self.batch_size = model, batch_size
        self.queue: asyncio.Queue[Request] = asyncio.Queue(queue_size)
        self.batcher = asyncio.create_task(self.serve())

    async def embed(self, texts: list[str]) -> torch.Tensor:
        reply: asyncio.Future[torch.Tensor] = asyncio.get_running_loop().create_future()
        await self.queue.put((texts, reply))
        return await reply

    async def serve(self) -> None:
        while True:
            batch = [await self.queue.get()]
            while len(batch) < self.batch_size and not self.queue.empty():
                batch.append(self.queue.get_nowait())
            await self.answer(batch)

    async def answer(self, batch: list[Request]) -> None:
        if not (batch := [(texts, reply) for texts, reply in batch if not reply.done()]):
            return
        try:
            rows = await asyncio.to_thread(self.model, [t for texts, _ in batch for t in texts])
        except Exception as error:
            if len(batch) > 1:
                await self.answer(batch[: len(batch) // 2])
                await self.answer(batch[len(batch) // 2 :])
            elif not batch[0][1].done():
                batch[0][1].set_exception(error)
            return
        parts = rows.split([len(texts) for texts, _ in batch])
        for (_, reply), part in zip(batch, parts, strict=True):
            if not reply.done():
                reply.set_result(part)


def requests(count: int) -> list[list[str]]:
    """Requests of one to three different sentences."""
    words = itertools.product(
        ["A child", "The old sailor", "My neighbour's cat", "Nobody", "The committee"],
        ["paints", "has never seen", "is looking for", "wrote a song about"],
        ["the harbour", "a red bicycle", "fresh bread", "the stars"],
        ["today", "in the rain", "before breakfast", "once more", "with great care"],
    )
    sentences = itertools.cycle(map(" ".join, words))
    return [list(itertools.islice(sentences, 1 + index % 3)) for index in range(count)]


async def check(make_service: Any, model: Model) -> float:
    """The largest difference from direct calls, in a burst that has one bad request."""
    service, good = make_service(model, BATCH_SIZE, QUEUE_SIZE), requests(40)
    burst = map(service.embed, [*good[:20], ["word " * 600], *good[20:]])
    answers = await asyncio.gather(*burst, return_exceptions=True)
    assert isinstance(answers.pop(20), ValueError)
    served, direct = torch.cat(answers), torch.cat([model(texts) for texts in good])
    torch.testing.assert_close(served, direct, rtol=0, atol=1e-5)
    return (served - direct).abs().max().item()


async def load(make_service: Any, model: Model, count: int) -> tuple[float, float]:
    """Requests per second and their p99 latency, when each client sends one after the other."""
    service, unsent = make_service(model, BATCH_SIZE, QUEUE_SIZE), iter(requests(count))
    latencies = []

    async def client() -> None:
        for texts in unsent:
            sent = time.perf_counter()
            await service.embed(texts)
            latencies.append(time.perf_counter() - sent)

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return count / (time.perf_counter() - start), statistics.quantiles(latencies, n=100)[-1]


def main() -> None:
    from transformers import AutoModel, AutoTokenizer

    model = embedder(AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL))
    services = {"Rust": Service, "asyncio": AsyncioService}
    for name, service in services.items():
        difference = asyncio.run(check(service, model))
        print(f"{name}: embeddings are within {difference:.0e} of direct calls")

    def no_model(texts: list[str]) -> torch.Tensor:
        return torch.empty(len(texts), 384)

    print(f"\n{CLIENTS} clients{'':26}requests/s    p99 ms")
    for title, subject, count in [("all-MiniLM-L6-v2", model, 640), ("no model", no_model, 20000)]:
        for name, service in services.items():
            throughput, p99 = asyncio.run(load(service, subject, count))
            print(f"{title:20}{name:16}{throughput:10,.0f}{p99 * 1e3:10.1f}")


if __name__ == "__main__":
    main()
