"""Data whose pixels say which sample they are: image n is red n, and its conditioning image green n."""

import io
import json
import os
import tarfile

from PIL import Image

from shardtrain.data.batches import load_value
from shardtrain.data.media.images import centred, decode
from shardtrain.data.sampling.crops import Crop

CAPTIONS = ["a red circle", "a café, at night", "NA", "007", 'the "big" one; null']
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12345\n"
EXPECTED = [(n, n, (caption,)) for n, caption in enumerate(CAPTIONS)]


def png(red=0, green=0, size=(16, 16)):
    file = io.BytesIO()
    Image.new("RGB", size, (red, green, 0)).save(file, "PNG")
    return file.getvalue()


def bmp(red):
    """Every colour makes a file of the same size."""
    file = io.BytesIO()
    Image.new("RGB", (16, 16), (red, 0, 0)).save(file, "BMP")
    return file.getvalue()


def rewrite(path, content):
    """Change a file in place, and keep its size and its modification time."""
    before = path.stat()
    assert len(content) == before.st_size
    # The change time may move only with the kernel's tick.
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("r+b") as file:
            file.write(content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def trained_on(dataset):
    """For each sample the number of its image as a batch would load it, and its first caption."""
    return [
        (round(255 * load_value(Crop(item.image, centred(size, size)), "nearest")[0, 0, 0].item()), item["caption"][0])
        for (size, *_), items in dataset.buckets.items()
        for item in items
    ]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def pictures(image="images/{}.png", conditioning="edges/{}.png", count=5):
    files = {image.format(n): png(red=n) for n in range(count)}
    return files | {conditioning.format(n): png(green=n) for n in range(count) if conditioning}


def texts(name):
    return {name.format(n): caption for n, caption in enumerate(CAPTIONS)}


def rows(image="file_name", conditioning="conditioning_image", caption="text"):
    return [{image: f"images/{n}.png", conditioning: f"edges/{n}.png", caption: c} for n, c in enumerate(CAPTIONS)]


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def tar(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in files.items() if isinstance(files, dict) else files:
            content = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def seen(dataset):
    """For each sample the numbers of its image and its conditioning image, and its captions."""
    return [
        (
            decode(item.image.picture).getpixel((0, 0))[0],
            item.get("conditioning") and decode(item["conditioning"].picture).getpixel((0, 0))[1],
            item.get("caption", ()),
        )
        for items in dataset.buckets.values()
        for item in items
    ]
