import dlbridge
import dlbridge_probe
import pytest


@pytest.fixture(params=["extension", "library"])
def probe(request):
    if request.param == "library":
        return dlbridge.load_module(dlbridge_probe.PLUGIN_PATH)
    return dlbridge_probe
