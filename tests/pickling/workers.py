"""Programs that send dlbridge's objects to other processes: `workers.py NAME [START METHOD]`.

They run apart from the tests, whose process has threads of many frameworks and is unsafe to fork.
"""

import multiprocessing
import operator
import os
import sys
import tempfile

import dlbridge
import dlbridge_probe as probe
import numpy as np


def stay_on_loopback(event, arguments):
    if event in ("socket.bind", "socket.connect") and isinstance(address := arguments[1], tuple):
        assert address[0] in ("127.0.0.1", "::1"), f"{event} to {address}"


sys.addaudithook(stay_on_loopback)  # spawned workers run this too


def expect(error, function, *args):
    try:
        function(*args)
    except error as caught:
        return caught
    raise AssertionError(f"no {error}")


def make_ops():
    """Ops of lambdas and closures, which a worker cannot import."""
    factor = 2
    double = dlbridge.op(
        probe.double_into, out=lambda x: x, backward=lambda inputs, output, grad: (factor * grad,)
    )
    row_sums = dlbridge.op(
        dlbridge.load_module(probe.PLUGIN_PATH).row_sums_into,
        out=lambda x: dlbridge.Spec(x.dtype, x.shape[:1]),
    )
    return double, row_sums


def pool(method):
    # The workers start first, so even forked ones have to load the library.
    with multiprocessing.get_context(method).Pool(2) as workers:
        plugin = dlbridge.load_module(probe.PLUGIN_PATH)
        tensors = [dlbridge.from_dlpack(np.full(4, n, np.float32)) for n in range(6)]
        for function in probe.sum_f32, plugin.sum_f32, dlbridge.convert_func(plugin.sum_f32):
            assert workers.map(function, tensors) == [0, 4, 8, 12, 16, 20]

        made = workers.apply(plugin.zeros_of, (dlbridge.DataType("bfloat16"), [2, 3]))
        assert repr(made) == "<dlbridge.Tensor bfloat16[2, 3]>"
        assert workers.apply(getattr, (plugin, "echo")) is plugin.echo
        assert workers.apply(plugin.total_of, (plugin.Tally(4),)) == 4
        negate = dlbridge.py_func(operator.neg, dlbridge.Spec("float32"))
        assert probe.sum_f32(workers.apply(negate, (tensors[1],))) == -4
        nested = {"on": dlbridge.Device("cuda:1"), "sizes": [1, dlbridge.List([2])]}
        assert workers.apply(probe.echo, (nested,)) == nested

        (double, row_sums), rows = make_ops(), np.arange(6, dtype=np.float32).reshape(2, 3)
        np.testing.assert_array_equal(workers.map(double, rows), 2 * rows)
        assert workers.apply(row_sums, (rows,)).tolist() == [3, 12]
        assert workers.apply(probe.echo, (double,))(rows[1]).tolist() == [6, 8, 10]

        expect(dlbridge.PanicError, workers.apply, plugin.panic)
        error = expect(RuntimeError, workers.apply, probe.fail_with_status, (14,))
        assert dlbridge.status_of(error) == "UNAVAILABLE"


class Doubles:
    def __init__(self, kernel, rows):
        self.kernel, self.rows, self.op = kernel, rows, make_ops()[0]

    def __len__(self):
        return self.rows.shape[0]

    def __getitem__(self, index):
        out = probe.zeros_of("float32", self.rows.shape[1:])
        self.kernel(np.asarray(self.rows)[index], out)
        return os.getpid(), out, self.gradient(index)

    def gradient(self, index):
        import torch

        x = torch.tensor(np.asarray(self.rows)[index], requires_grad=True)
        self.op(x).square().sum().backward()
        return x.grad.numpy()


def data_loader(method):
    from torch.utils.data import DataLoader

    rows = np.arange(24, dtype=np.float32).reshape(8, 3)
    kernel = dlbridge.load_module(probe.PLUGIN_PATH).double_into
    options = {"num_workers": 2, "multiprocessing_context": method, "timeout": 200}
    data = Doubles(kernel, dlbridge.from_dlpack(rows))
    batches = DataLoader(data, batch_size=2, collate_fn=list, **options)
    pids, doubled, gradients = zip(*(item for batch in batches for item in batch), strict=True)
    assert len(set(pids) - {os.getpid()}) == 2
    assert {type(row) for row in doubled} == {dlbridge.Tensor}
    np.testing.assert_array_equal(doubled, 2 * rows)
    np.testing.assert_array_equal(gradients, 8 * rows)


def cluster():
    import dask.array as da
    from distributed import Client, LocalCluster

    plugin = dlbridge.load_module(probe.PLUGIN_PATH)
    whole = np.arange(256 * 96, dtype=np.float32).reshape(256, 96)

    def doubled(block, kernel):
        out = np.empty_like(block)
        # Dask leaves an array wherever it fell in the message that brought it.
        kernel(np.require(block, requirements="A"), out)
        return out

    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 2}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, **local) as nodes, Client(nodes) as client:
        chunked = da.from_array(whole, chunks=(64, 32))
        for kernel in plugin.double_into, probe.double_into:
            mapped = chunked.map_blocks(doubled, kernel, dtype=np.float32)
            np.testing.assert_array_equal(mapped.compute(), 2 * whole)
        np.testing.assert_array_equal(chunked.map_blocks(plugin.copy_of).compute(), whole)

        (double, row_sums), scale = make_ops(), dlbridge.op(probe.scale_into, lambda x: x)
        mapped = chunked.map_blocks(double).T.map_blocks(scale, by=3)
        np.testing.assert_array_equal(mapped.compute(), 6 * whole.T)
        sums = chunked.rechunk((64, 96)).map_blocks(row_sums, drop_axis=1, dtype=np.float32)
        np.testing.assert_array_equal(sums.compute(), whole.sum(1))

        # A native tensor goes from here to one worker, on to the other, and back.
        first, second = client.nthreads()
        sent = client.scatter(dlbridge.from_dlpack(whole.T), workers=[first])
        moved = client.submit(plugin.echo, sent, workers=[second]).result()
        assert (type(moved), moved.strides, moved.read_only) == (dlbridge.Tensor, (1, 96), False)
        np.testing.assert_array_equal(np.asarray(moved), whole.T)

        expect(dlbridge.PanicError, client.submit(plugin.panic).result)
        error = expect(RuntimeError, client.submit(plugin.fail_with_status, 14).result)
        assert dlbridge.status_of(error) == "UNAVAILABLE"

        with tempfile.TemporaryDirectory() as folder:
            with_another_install(client, folder)


def with_another_install(client, folder):
    """The workers have a packaged library in another folder, and this process's one is gone."""
    from installed import install

    ours, theirs = install(f"{folder}/ours"), install(f"{folder}/theirs")
    sys.path.append(ours)
    client.run(lambda: sys.path.append(theirs))
    import packaged

    os.remove(packaged._native.__file__)
    assert client.submit(packaged.as_ints, (1, 2)).result() == [1, 2]
    ledger = client.submit(packaged.Ledger).result().add(2)
    assert client.submit(packaged.Ledger.add, ledger, 3).result().total == 5
    double = dlbridge.op(packaged.double_into, out=lambda x: x)
    assert client.submit(double, np.ones(2, np.float32)).result().tolist() == [2, 2]
    assert expect(packaged.Unlisted, client.submit(packaged.fail_unlisted).result).step >= 0


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("done")
