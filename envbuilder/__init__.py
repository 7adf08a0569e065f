"""Locked, compiled and checked torch + CUDA + DeepSpeed training environments."""

__version__ = "0.2.9"
