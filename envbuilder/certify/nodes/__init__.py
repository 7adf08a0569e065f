"""The checks that cross nodes. ssh or srun starts an agent on each node, and each agent starts torchrun."""
