"""Data whose pixels say which sample they are: image n is red n, and its conditioning image green n."""

import io
import json
import tarfile

from PIL import Image

from shardtrain.data.images import decode

CAPTIONS = ["a red circle", "a café, at night", "NA", "007", 'the "big" one; null']
EXPECTED = [(n, n, (caption,)) for n, caption in enumerate(CAPTIONS)]


def png(red=0, green=0, size=(16, 16)):
    file = io.BytesIO()
    Image.new("RGB", size, (red, green, 0)).save(file, "PNG")
    return file.getvalue()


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
