"""The probe's library as an installed package, which is called `packaged`."""

import shutil
from pathlib import Path

import dlbridge_probe as probe
from dlbridge._cli import project


def install(folder):
    """Makes an install in `folder`, and returns what to put on the path.

    The library is a copy, since a file has one set of classes in a process, however it is loaded.
    """
    project.create(Path(folder, "packaged"), {}, is_library=True)
    site = Path(folder, "packaged/python")
    (site / "packaged/_lib").mkdir()
    shutil.copy(probe.PLUGIN_PATH, site / "packaged/_lib/libpackaged.so")
    return str(site)
