"""The disk cache, which holds what can be computed again.

`kinds` lists what is stored. A small value is a `results.Result`, and anything larger is a folder that a job claims
through `folders`. `entries` finds both for `shardtrain cache`.
"""
