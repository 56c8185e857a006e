"""Helpers for errors, messages, files and seeds, which know nothing of ranks."""
