"""Measurements that take minutes. Each compares within one run; docs/figures.md has the results."""
