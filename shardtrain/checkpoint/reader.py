"""Reading a checkpoint's tensors, whatever number of ranks wrote them."""

from collections.abc import Callable, Iterable
from pathlib import Path

from shardtrain.checkpoint.group import Group, Outline
from shardtrain.checkpoint.manifest import EMA, MODEL, Manifest
from shardtrain.checkpoint.shard_files import ShardFiles


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest.read(path)
        self.files = ShardFiles(path, self.manifest.files)
        # Once this is set, a group reads only the headers that it needs. It must be that of all files.
        self.outline: Outline | None = None
        self._groups: dict[str, Group] = {}

    def group(self, name: str) -> Group:
        """Return one group of tensors. Only its own files are opened, so gathering never reads the optimizer's."""
        if self.outline is not None:
            # It is not kept, since a run holds on to its checkpoint long after it has read the tensors.
            return Group.outlined(self.files, name, self.outline)
        if name not in self._groups:
            self._groups[name] = Group.read(self.files, name)
        return self._groups[name]

    def weights(self, ema: bool) -> Group:
        """Return the live or the averaged weights. What does not train has no average, and is taken as it is."""
        return self.group(MODEL).overlaid_with(self.group(EMA)) if ema else self.group(MODEL)

    def verify(self, filenames: Iterable[str], on_progress: Callable[[int], object] = lambda size: None) -> Outline:
        """Check every byte of these files, and return their outline."""
        outline, numbers = Outline(), {name: file for file, name in enumerate(self.files.names)}
        for filename in filenames:
            outline.add(self.files.verified_pieces(numbers[filename], on_progress))
        return outline
