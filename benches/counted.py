"""The process that instructions.py runs under callgrind. It dumps one profile per loop.

Usage: counted.py REQUESTS MODULES ONLY
"""

import ctypes
import gc
import re
import sys

# Both loops pay for the requests and for starting a thread, so their difference is the calls alone.
LENGTHS = 200, 1200
ROUNDS = 3


def main(requests: str, modules: str, only: str) -> None:
    # The package would bring its own runtime, and the modules would join that.
    sys.modules["dlbridge"] = None
    sys.path.insert(0, modules)
    import columns
    import rows

    names = columns.DLBRIDGE_MODULES.values()
    found = rows.cases({name: columns.extension(name) for name in names})
    cases = {f"{row} {module}": case for (row, module, _), case in found.items()}
    # Every row runs first, so that `only` does not change the state that the others leave.
    for case in cases.values():
        case(max(LENGTHS))
    gc.collect()
    gc.freeze()

    callgrind = ctypes.PyDLL(requests)
    callgrind.instrument()
    for name in filter(re.compile(only).search, cases):
        for calls in LENGTHS * ROUNDS:
            label = f"{name} {calls}".encode()
            callgrind.zero()
            cases[name](calls)
            callgrind.dump(label)
    callgrind.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
