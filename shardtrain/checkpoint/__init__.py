"""The checkpoint format, with its saving and reading. Reading does not import torch."""
