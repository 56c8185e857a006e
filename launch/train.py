"""Entry point for torchrun. Takes the arguments of `shardtrain train`."""

import sys

from shardtrain.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
