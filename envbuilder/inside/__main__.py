"""`python THIS_FOLDER MODULE ARGUMENT...` calls one of its modules' `main`, in a Python that has no envbuilder.

The folder is loaded as a package of its own. On sys.path it could hide the target's own modules.
"""

import importlib.util
import os
import sys

PACKAGE = "envbuilder_inside"

if __name__ == "__main__":
    folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    spec = importlib.util.spec_from_file_location(PACKAGE, os.path.join(folder, "__init__.py"))
    if spec is None or sys.version_info < (3, 8):
        sys.exit("The checks need Python 3.8 or later, as torch 2.1 does.")
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    sys.exit(importlib.import_module(PACKAGE + "." + sys.argv[1]).main(*sys.argv[2:]))
