"""`shardtrain check-data`: a contact sheet of samples as the model will see them."""

from pathlib import PureWindowsPath

from PIL import Image

from shardtrain.config.schema import TrainConfig
from shardtrain.data.batches import load_pixels
from shardtrain.data.dataset import Dataset
from shardtrain.data.images import to_image
from shardtrain.data.sheet import contact_sheet
from shardtrain.data.stream import SampleStream

_SAMPLES_SHOWN = 16
_IMAGES_ACROSS = 4


def sample_sheet(dataset: Dataset, config: TrainConfig) -> Image.Image:
    stream = SampleStream(dataset, [], config, global_batch=1)
    rows = []
    for visit in stream.visits(range(min(_SAMPLES_SHOWN, len(dataset)))):
        pictures = [picture for picture in (visit.item.image, visit.item.conditioning) if picture]
        pixels = [load_pixels(picture, visit.frame, config.image_interpolation_mode) for picture in pictures]
        name = PureWindowsPath(visit.item.image.picture.name).name
        rows.append((f"{name}: {visit.caption}", [to_image(values.numpy()) for values in pixels]))
    return contact_sheet(rows, columns=_IMAGES_ACROSS // len(rows[0][1]))
