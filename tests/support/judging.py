"""A tiny DINOv2, and a metric whose value at each step is given."""

import numpy as np
import torch
import transformers

from shardtrain.plugin import Metric, register
from shardtrain.training.hooks import add_update_hook


def write_dinov2(folder):
    """It has the settings of facebook/dinov2-small, but for its sizes."""
    torch.manual_seed(0)
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    config.initializer_range = 0.5  # With less, all pictures would have nearly the same features.
    transformers.Dinov2Model(config).save_pretrained(folder)
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 28, "width": 28}}
    colours = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    transformers.BitImageProcessor(**sizes, **colours).save_pretrained(folder)
    return folder


@torch.no_grad()
def features_of(pictures, source):
    pixels = transformers.AutoImageProcessor.from_pretrained(source)(pictures, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(source)(**pixels).last_hidden_state[:, 0].double().numpy()


def plain_kid(made, real):
    """The estimate of Bińkowski et al., pair by pair."""

    def mean_kernel(pairs):
        return np.mean([(x @ y / len(x) + 1) ** 3 for x, y in pairs])

    within = [mean_kernel((x, y) for i, x in enumerate(s) for j, y in enumerate(s) if i != j) for s in (made, real)]
    return sum(within) - 2 * mean_kernel((x, y) for x in made for y in real)


def scripted(values, *, higher, memory=0):
    """Return a `before` that adds the metric "scripted", which gives `values[step]`."""

    def before(rank):
        states = []

        def note(state):
            states.append(state)
            return torch.enable_grad()

        @register
        class Scripted(Metric):
            name, higher_is_better = "scripted", higher

            def memory_bytes(self):
                return memory

            def measure(self, sample, case):
                return values[states[-1].progress.step if states else 0]

        add_update_hook(note)

    return before
