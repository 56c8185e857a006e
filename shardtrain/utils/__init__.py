"""These helpers for errors, messages, files and seeds know nothing of ranks."""
