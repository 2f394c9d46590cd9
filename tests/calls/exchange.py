"""What the probe and the twin pass each other. It needs no `dlbridge` package.

tests/compat runs this on the released probe, so it may use only the functions that that one has.
"""

import gc
from functools import partial

import numpy as np


def error_of(call, *args):
    try:
        call(*args)
    except BaseException as error:
        return error
    raise AssertionError("nothing was raised")


def tensors(probe, twin):
    ours, theirs = probe.lend(lambda x: x), twin.ones(4)
    assert type(ours) is type(theirs)
    assert twin.dot(1, ours, theirs) == 6 and probe.sum_f32(theirs) == 4
    assert twin.echo(ours) is ours and probe.echo(theirs) is theirs
    assert "writable" in str(error_of(probe.double_into, ours, twin.ones(4, True)))


def views(probe, twin):
    x = np.ones(4, np.float32)
    conflicts = [
        (twin.while_writing, lambda *_: probe.sum_f32(x)),
        (twin.while_writing, lambda *_: probe.fill_f32(x, 1)),
        (probe.while_writing, lambda *_: twin.dot(1, x, x)),
        (probe.while_reading, lambda *_: twin.while_writing(x, int)),
    ]
    for hold, use in conflicts:
        for attempt in use, partial(probe.apply_on_thread, use):
            error = error_of(hold, x, attempt)
            assert "borrowed" in str(error), error
        use()  # the view has ended
    x[:] = 1
    assert probe.while_reading(x, lambda _: twin.dot(1, x, x)) == 4
    assert twin.while_writing(x[:2], lambda: probe.sum_f32(x[2:])) == 2


def functions(probe, twin):
    ones = twin.ones(4)
    assert probe.apply_on_thread(twin.make_scaler(3), 2) == 6
    assert twin.apply(probe.make_adder(1), 2) == 3
    assert probe.apply_on_thread(twin.dot, 2, ones, ones) == 8
    assert probe.apply_on_thread(twin.apply, lambda x: x + 1, 2) == 3
    assert twin.echo(probe.sum_f32) is probe.sum_f32
    probe.drop_on_thread(lambda: [twin.ones(3), twin.make_scaler(1), twin.Token(1)])


def containers(probe, twin):
    entries, items = twin.make_dict(), twin.make_list()
    entries.update({i: "a long enough value" for i in range(50)})
    items.extend(range(50))
    assert probe.echo(entries) is entries and len(entries) == len(items) == 51
    # The probe grows what the twin allocated.
    for i in range(50, 150):
        probe.list_push(items, i)
        probe.dict_insert(entries, i, twin.Token(i))
    assert items[-1] == probe.dict_lookup(entries, 149).number == 149
    assert probe.dict_lookup(entries, "from") == "the twin"
    array, mapping = twin.apply(probe.freeze, [1, "two"], {"three": 3})
    assert (list(array), dict(mapping)) == ([1, "two"], {"three": 3})


def instances(probe, twin):
    token, counter = twin.Token(5), probe.Counter(7)
    assert probe.apply(lambda token: token.number, token) == 5
    assert probe.echo(token) is token and twin.echo(counter) is counter
    assert twin.apply(probe.count_of, counter) == 7
    assert type(twin.apply(probe.make_counter, 1)) is probe.Counter
    assert type(error_of(probe.count_of, token)) is TypeError


def errors(probe, twin):
    original = ValueError("same")

    def fail():
        raise original

    assert error_of(probe.apply_on_thread, twin.apply, fail) is original
    assert error_of(twin.apply, probe.apply_on_thread, fail) is original
    assert probe.status_of(twin.fail) == probe.status_of(lambda: twin.fail()) == "NOT_FOUND"
    assert probe.status_of(lambda: twin.apply(probe.fail_with_status, 14)) == "UNAVAILABLE"
    assert list(probe.describe_error(twin.fail))[:2] == ["KeyError", "from the twin"]
    assert type(error_of(twin.apply, probe.make_failing("why"))) is ValueError

    caused = error_of(twin.apply, probe.parse_setting, fail)
    assert str(caused) == "bad setting" and caused.__cause__ is original
    caused = error_of(twin.apply, probe.parse_setting, twin.fail)
    assert repr(caused.__cause__) == "KeyError('from the twin')"


PARTS = tensors, views, functions, containers, instances, errors


def exchange_without_leaks(probe, twin):
    def live_blocks():
        for part in PARTS:
            part(probe, twin)
        gc.collect()
        allocated, freed = twin.allocations()
        return allocated - freed

    counts = [live_blocks() for _ in range(4)]
    assert counts[1] == counts[3], counts
