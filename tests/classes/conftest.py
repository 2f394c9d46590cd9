import dlbridge
import pytest


@pytest.fixture(params=["extension", "library"])
def probe(request):
    import dlbridge_probe  # only once `--library` has been seen

    if request.param == "library":
        return dlbridge.load_module(dlbridge_probe.PLUGIN_PATH)
    return dlbridge_probe
