"""Make and check many rows, on this machine or on Slurm."""
