"""The fields of the built-in methods, for tests of the data alone."""

from dataclasses import replace

from shardtrain.data.fields import caption_field, image_field, with_mask
from shardtrain.data.sampling.mixture import Mixture, Source
from shardtrain.methods.controlnet import ControlNet
from shardtrain.training.setup.settings import resolve_config


def config_and_fields(*, pairs=True, captions=None, **settings):
    """They are a ControlNet's, unless `pairs` is off. `captions` replace the data's own, and with () there are none."""
    settings = {name: str(value) if hasattr(value, "is_dir") else value for name, value in settings.items()}
    config = resolve_config(
        {"resolution": 16, "method": "controlnet" if pairs else "full", "center_crop": True, **settings}, None
    )
    fields = (image_field(config), *([] if captions == () else [replace(caption_field(config), fixed=captions)]))
    fields = with_mask(fields, config)
    return config, ControlNet.data_fields(fields, config, None) if pairs else fields


def mixture_of(dataset, fields, config):
    """The mixture of a run with one source."""
    return Mixture([Source(dataset, fields, config)])
