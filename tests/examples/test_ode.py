"""The ODE example."""

import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from dlbridge_ode import solve
from scipy.integrate import solve_ivp


@pytest.mark.parametrize("xp", [np, torch])
@pytest.mark.parametrize("t_end", [2.0, -1.0, 0.0])
def test_decay_in_the_callers_kind(xp, t_end):
    y0, kinds = xp.asarray(np.arange(1.0, 7.0))[::2], set()
    y = solve(lambda t, y: kinds.add(type(y)) or -y, y0, t_end=t_end, rtol=1e-10, atol=1e-12)
    assert kinds | {type(y)} == {type(y0)}
    np.testing.assert_allclose(y, np.exp(-t_end) * np.array([1, 3, 5]), rtol=1e-8)


def test_lorenz_matches_scipy_with_as_much_work():
    calls = []

    def f(t, state):
        calls.append(t)
        x, y, z = state
        return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    ours = solve(f, np.ones(3), 5.0, 1e-9, 1e-11)
    count = len(calls)
    theirs = solve_ivp(f, (0, 5), np.ones(3), rtol=1e-9, atol=1e-11)
    np.testing.assert_allclose(ours, theirs.y[:, -1], rtol=1e-6)
    assert count == pytest.approx(theirs.nfev, rel=0.02)


@pytest.mark.parametrize("xp", [np, torch])
def test_the_callback_sees_the_solvers_own_buffer(xp):
    addresses = set()
    solve(lambda t, y: addresses.add(probe.address_of(y)) or -y, xp.asarray(np.ones(1000)), 1.0)
    assert len(addresses) == 1 and addresses.pop() % 64 == 0


@pytest.mark.parametrize("xp", [np, torch])
def test_states_that_the_callback_keeps_do_not_change(xp):
    kept = []
    solve(lambda t, y: kept.append((y, y.tolist())) or -y, xp.asarray(np.ones(2)), 1.0)
    assert len(kept) > 6 and all(y.tolist() == then for y, then in kept)


def test_the_callback_may_return_its_argument():
    assert solve(lambda t, y: y, np.ones(1), 1.0)[0] == pytest.approx(np.e, rel=1e-5)


@pytest.mark.parametrize(
    ("f", "y0", "error", "message"),
    [
        (lambda t, y: 1 / 0, np.ones(1), ZeroDivisionError, "division"),
        (lambda t, y: np.ones(2), np.ones(1), ValueError, r"must return float64\[1\]"),
        (lambda t, y: None, np.ones(1), TypeError, "result must be a tensor, got None"),
        (lambda t, y: y * np.nan, np.ones(1), FloatingPointError, "step size vanished"),
        (lambda t, y: y, np.ones(1, np.float32), TypeError, "argument 'y0' must be a 1-d float64"),
    ],
)
def test_errors(f, y0, error, message):
    with pytest.raises(error, match=message):
        solve(f, y0, 1.0)
