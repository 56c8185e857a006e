"""Metrics, which score validation samples."""
