"""What happens to files."""

import os


def flip_byte(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def _change_step(checkpoint):
    manifest = checkpoint / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"position": ', '"position": 1'))


SHARD = "shards/model-00001.safetensors"
# Each with the file that a message must name.
DAMAGE = {
    "flipped data byte": (lambda checkpoint: flip_byte(checkpoint / SHARD, -5), SHARD),
    "flipped header byte": (lambda checkpoint: flip_byte(checkpoint / SHARD, 200), SHARD),
    "truncated shard": (lambda checkpoint: os.truncate(checkpoint / SHARD, 1000), SHARD),
    "missing shard": (lambda checkpoint: (checkpoint / SHARD).unlink(), SHARD),
    "changed manifest": (_change_step, "manifest.json"),
    "missing manifest": (lambda checkpoint: (checkpoint / "manifest.json").unlink(), "manifest.json"),
}
