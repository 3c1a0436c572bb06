"""The non-local block with concatenation affinity."""

from .reference import NonLocalBlock

__all__ = ["NonLocalBlock"]
