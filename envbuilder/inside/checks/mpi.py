"""mpi4py, with the MPI that the environment would use."""

from __future__ import annotations

import os
import shutil
import sys

from .context import Context, Details, require, run

_RANK = """
from mpi4py import MPI
world = MPI.COMM_WORLD
total = world.allreduce(world.rank + 1)
if world.rank == 0:
    print(f"total={total}", MPI.get_vendor()[0])
"""


def mpi4py(context: Context) -> Details:
    mpiexec = shutil.which("mpiexec", path=f"{sys.prefix}/bin:{os.environ.get('PATH', '')}")
    require(mpiexec, "mpi4py has no MPI: there is no mpiexec", "Install mpich or openmpi from conda-forge.")
    # Two ranks on this machine, even as root, on one core, or inside a Slurm job.
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "PBS_", "PMI"))
    }
    env.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    env.update(OMPI_MCA_rmaps_base_oversubscribe="1", PRTE_MCA_rmaps_default_mapping_policy=":oversubscribe")
    output = run([str(mpiexec), "-n", "2", sys.executable, "-c", _RANK], env)
    require(
        "total=3 " in output,
        "two MPI ranks did not find each other",
        "mpiexec belongs to another MPI than the library that mpi4py loads.",
    )
    return {"mpi": output.partition("total=3 ")[2].splitlines()[0]}
