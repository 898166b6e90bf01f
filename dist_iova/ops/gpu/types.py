"""Annotations for kernel arguments. Triton acts on `int` and `float`, and passes over these."""

from typing import Any, TypeAlias

Pointer: TypeAlias = Any
Value: TypeAlias = Any
