"""The index of a source's samples, which the ranks build together on disk and then map.

`listing` cuts the source into parts, `checking` turns each part's samples into items, and `table` joins those. Each
file is named by what it was made from, so an interrupted build goes on, and a change rebuilds only its own part.
"""
