"""Detectors with Grid Sensitive decoding."""

from .reference import GridSensitiveDecode, YoloDetector

__all__ = ["GridSensitiveDecode", "YoloDetector"]
