"""The command line's jobs as functions."""

from .checking import Report, check
from .demonstration import demo
from .diagnosis import doctor
from .inspection import inspect
from .running import run

__all__ = ["Report", "check", "demo", "doctor", "inspect", "run"]
