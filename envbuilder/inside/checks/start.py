"""Run by the target's Python: `start.py SCRATCH [MODULE]`. Loads the folder above as a package of its own.

Neither this folder nor envbuilder goes on sys.path, where they could hide the target's own modules.
"""

import importlib
import importlib.util
import os
import sys

PACKAGE = "envbuilder_inside"


def main():  # type: ignore[no-untyped-def]  # no annotation, so that any Python gets as far as the message
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit("The checks need Python 3.8 or later, as torch 2.1 does.")
    folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    spec = importlib.util.spec_from_file_location(
        PACKAGE, os.path.join(os.path.dirname(folder), "__init__.py")
    )
    if spec is None:
        sys.exit("The checks are missing.")
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    module = sys.argv[2] if len(sys.argv) > 2 else "driver"
    importlib.import_module(PACKAGE + ".checks." + module).main(sys.argv[1])


if __name__ == "__main__":
    main()  # type: ignore[no-untyped-call]
