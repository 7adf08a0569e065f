"""The old name of lock/ops.py."""

from envbuilder.lock.ops import ALL
from envbuilder.lock.ops import load_ops as load_recipe

__all__ = ["ALL", "load_recipe"]
