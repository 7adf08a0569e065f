import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.gpu.stand_in import Gpu, Host

prefix, count, *command = sys.argv[1:]
with tempfile.TemporaryDirectory() as folder:
    variables = Host(Path(folder)).add_runtime_of(Path(prefix).absolute()).variables(*[Gpu()] * int(count))
    sys.exit(subprocess.call(command, env=os.environ | variables))
