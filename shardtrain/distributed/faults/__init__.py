"""Stopping, failing, and noticing a stall."""
