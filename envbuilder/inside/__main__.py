"""`python THIS_FOLDER MODULE ARGUMENT...` runs one of its modules, in a Python that has no envbuilder.

The folder is loaded as a package of its own. On sys.path it could hide the target's own modules.
"""

import importlib.util
import os
import runpy
import sys

PACKAGE = "envbuilder_inside"

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location(PACKAGE, os.path.join(sys.path.pop(0), "__init__.py"))
    assert spec
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    runpy.run_module(f"{PACKAGE}.{sys.argv.pop(1)}", run_name="__main__", alter_sys=True)
