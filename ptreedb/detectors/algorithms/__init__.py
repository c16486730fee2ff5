"""Algorithms that several detectors share."""
