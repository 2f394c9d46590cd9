"""Exception classes that Rust declares, in an extension and in a plain library."""

import copy
import multiprocessing
import pickle
import struct
from concurrent.futures import ProcessPoolExecutor

import dlbridge
import dlbridge_probe as probe
import dlbridge_twin as twin
import numpy as np
import pytest
from support import run_python

plugin = dlbridge.load_module(probe.PLUGIN_PATH)


@pytest.fixture(params=[probe, plugin], ids=["extension", "library"])
def module(request):
    return request.param


def raised(f, *args):
    with pytest.raises(Exception) as caught:
        f(*args)
    return caught.value


@pytest.mark.parametrize("name", ["diverge", "diverge_plainly"])
def test_an_error_arrives_as_its_class(module, name):
    error = raised(getattr(module, name), 3)
    assert type(error).__mro__[:3] == (module.Diverged, module.SolverError, ArithmeticError)
    assert (str(error), error.step, error.state) == ("diverged at step 3", 3, None)
    assert type(error.residuals) is list
    assert module.Diverged.__doc__ == "The residual grew."


def test_a_tensor_field_has_the_kind_of_the_first_argument(module):
    state = raised(module.diverge, 3, np.arange(2.0)).state
    assert type(state) is np.ndarray and state.tolist() == [0, 1]


def test_the_exception_being_handled_is_the_context():
    try:
        raise KeyError
    except KeyError as first:
        assert raised(probe.diverge, 3, np.ones(1)).__context__ is first


def test_a_declared_error_is_found_in_a_chain(module):
    cause = raised(module.fail_with_bad_setting, "rate", "x").__cause__
    assert type(cause) is module.BadSetting and vars(cause) == {"name": "rate"}
    assert repr(cause.__cause__) == "ValueError('invalid digit found in string')"
    assert dlbridge.status_of(cause) == "INVALID_ARGUMENT"


def test_a_base_may_be_any_python_class(module):
    error = raised(module.refuse)
    assert type(error) is module.Refused and isinstance(error, struct.error)
    error = pickle.loads(pickle.dumps(raised(module.lock, "a.db")))
    assert isinstance(error, PermissionError)
    assert (str(error), error.filename) == ("a.db is locked", "a.db")


def test_a_base_that_needs_more_than_a_message_fails_the_import():
    code = "import json, struct; struct.error = json.JSONDecodeError; import dlbridge_probe"
    last_line = run_python(code, check=False).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: the base of Refused must be an exception class")


def test_a_class_that_is_in_no_module_arrives_as_its_base():
    error = raised(probe.fail_unlisted)
    assert (type(error), error.step) == (probe.SolverError, 4)


def test_the_class_survives_other_extensions(module):
    assert type(raised(twin.apply, module.diverge, 3)) is module.Diverged
    assert raised(probe.apply_on_thread, module.diverge, 3).step == 3


def test_python_can_make_and_subclass_one(module):
    class Mine(module.Diverged):
        def __init__(self, step):
            super().__init__("mine", step=step)

    assert (Mine(2).args, Mine(2).step, Mine(2).state) == (("mine",), 2, None)
    with pytest.raises(TypeError, match="keyword"):
        module.Diverged("why", stepp=1)


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_it_pickles_and_copies(module, protocol):
    error = raised(module.diverge, 3)
    for again in pickle.loads(pickle.dumps(error, protocol)), copy.deepcopy(error):
        assert (type(again), again.args, vars(again)) == (type(error), error.args, vars(error))
    # A DataLoader's worker sends the class, and not the instance.
    assert pickle.loads(pickle.dumps(module.Diverged, protocol)) is module.Diverged


class OfLibrary(plugin.Diverged):
    pass


def test_a_subclass_of_a_librarys_class_pickles_by_its_name():
    assert type(pickle.loads(pickle.dumps(OfLibrary("why")))) is OfLibrary


def test_it_survives_a_process_pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for module in probe, plugin:
            error = pool.submit(module.diverge, 3).exception(60)
            assert (type(error), error.residuals) == (module.Diverged, [1, 8])


def test_it_needs_no_package():
    run_python(
        """
        import pickle, sys
        sys.modules["dlbridge"] = None
        import dlbridge_probe as probe
        try:
            probe.diverge(3)
        except probe.SolverError as error:
            again = pickle.loads(pickle.dumps(error))
        assert (type(again), again.step) == (probe.Diverged, 3)
        """
    )
