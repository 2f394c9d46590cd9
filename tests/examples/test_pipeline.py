"""The input pipeline example."""

import runpy
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import run_python

SOURCE = Path(__file__).parents[2] / "examples/pipeline/train.py"
example = SimpleNamespace(**runpy.run_path(str(SOURCE)))


def test_batches_keep_their_order_and_end_quietly(capfd):
    batches = list(example.batches(example.records(150)))
    assert [len(labels) for _, labels in batches] == [64, 64, 22]
    expected = zip(*map(example.decode, example.records(150)), strict=True)
    for column, rows in enumerate(expected):
        assert torch.cat([batch[column] for batch in batches]).tolist() == np.stack(rows).tolist()
    assert list(example.batches(iter([]))) == []
    assert capfd.readouterr().err == ""


def test_it_trains_a_model():
    losses = example.train(example.batches(example.records(6400)))
    assert np.mean(losses[-10:]) < losses[0] / 2


def test_an_error_arrives_with_its_traceback():
    def corrupt(record):
        raise OSError("bad record")

    def broken_source():
        yield from example.records(70)
        raise OSError("bad record")

    for data, frame in [
        (example.batches(example.records(9), corrupt), "corrupt"),
        (example.batches(broken_source()), "broken_source"),
    ]:
        with pytest.raises(OSError, match="bad record") as caught:
            list(data)
        assert traceback.extract_tb(caught.tb)[-1].name == frame


def test_memory_stays_flat_and_ctrl_c_stops_it():
    done = run_python(
        f"""
        import itertools, os, runpy, signal, time
        example = runpy.run_path({str(SOURCE)!r})
        batches, records, decode = example["batches"], example["records"], example["decode"]

        def resident_mib():
            with open("/proc/self/statm") as sizes:
                return int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20

        endless = batches(records(10**9))
        list(map(len, itertools.islice(endless, 50)))
        before = resident_mib()
        list(map(len, itertools.islice(endless, 600)))
        assert resident_mib() - before < 3

        def stall(record):
            os.kill(os.getpid(), signal.SIGINT) if next(calls) == 0 else None
            time.sleep(0.5)
            return decode(record)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        calls = itertools.count()
        try:
            next(batches(records(10**9), stall))
        except KeyboardInterrupt:
            print("stopped")
        """,
        timeout=180,
    )
    assert done.stdout == "stopped\n"
