"""The on-disk format, and exports from it. Reading and gathering do not import torch."""
