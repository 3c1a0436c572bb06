"""Detectors with Grid Sensitive decoding."""

from .detector import YoloDetector
from .reference import GridSensitiveDecode, GridSensitiveHead

__all__ = ["GridSensitiveDecode", "GridSensitiveHead", "YoloDetector"]
