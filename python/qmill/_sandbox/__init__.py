"""Runs work on untrusted input in other processes, which the kernel holds to limits."""

from qmill._sandbox.pool import LimitError, Sandbox

__all__ = ["LimitError", "Sandbox"]
