"""The trainer with FSDP's own guesses of what to gather next, to measure what the learned order gains."""

from contextlib import nullcontext
from unittest.mock import patch

from shardtrain.cli import main

if __name__ == "__main__":
    with patch("shardtrain.sharding.data_parallel.learning_prefetch_order", nullcontext):
        main()
