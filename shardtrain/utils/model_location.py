"""The files of a model, in a local folder or in a repository on the Hugging Face Hub."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import atomic_write, read_json
from shardtrain.utils.heartbeat import grace_period
from shardtrain.utils.log import log

# Configs, tokenizers and chat templates. Weights are fetched by name, since repositories hold them in several forms.
SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja")
_SMALL_FILES = [f"*{suffix}" for suffix in SMALL_SUFFIXES]
_WEIGHT_STEMS = ("diffusion_pytorch_model", "model", "pytorch_model")
# The files that show a folder to be a component, by a word in its name. Models have a config.json.
_MARKS = {
    "tokenizer": ("tokenizer_config.json", "tokenizer.json", "vocab.json", "spiece.model"),
    "scheduler": ("scheduler_config.json",),
    "feature_extractor": ("preprocessor_config.json",),
    "processor": ("preprocessor_config.json", "processor_config.json"),
}


class HubUnreachable(ShardtrainError):
    """A file that is not in the cache, while the Hub cannot say whether it exists."""


class Snapshot(NamedTuple):
    commit: str
    # The configs and tokenizer files, by their paths in the repository. A cache that has them all is complete.
    small_files: tuple[str, ...]


@dataclass
class HubAnswers:
    """The Hub's answers. It limits how often it may be asked, so rank 0 asks and relays them to the others.

    Nothing here names a cache, since each node may have its own.
    """

    # By repository and revision.
    snapshots: dict[tuple[str, str | None], Snapshot] = field(default_factory=dict)
    # By repository, commit and path: None for a file that does not exist, or why the Hub could not say.
    unavailable: dict[tuple[str, str, str], str | None] = field(default_factory=dict)

    def update(self, other: "HubAnswers") -> None:
        # Not a union, since an outage may have ended.
        self.snapshots, self.unavailable = other.snapshots, other.unavailable


own_answers, relayed_answers = HubAnswers(), HubAnswers()


@dataclass(frozen=True)
class WeightFiles:
    parts: list[Path]
    index: Path | None
    # The name of the index, or of the only part, as it would be without a variant.
    plain_name: str


@dataclass(frozen=True)
class ModelLocation:
    name_or_path: str
    subfolder: str = ""
    revision: str | None = None
    variant: str | None = None
    cache_dir: str | None = None

    def __str__(self) -> str:
        return f"{self.name_or_path}/{self.subfolder}" if self.subfolder else self.name_or_path

    @property
    def is_local(self) -> bool:
        return Path(self.name_or_path).is_dir()

    @property
    def folder(self) -> Path:
        """A local folder with the configs and tokenizer files."""
        if self.is_local:
            return Path(self.name_or_path, self.subfolder)
        return _snapshot(self.name_or_path, self.revision, self.cache_dir) / self.subfolder

    def component(self, name: str) -> "ModelLocation":
        """Return a pipeline's component. Early repositories keep all components at the top."""
        return replace(self, subfolder=name) if (self.folder / name).is_dir() else self

    def holds(self, component: str) -> bool:
        """Say whether the folder has the config of such a component."""
        marks = next((names for word, names in _MARKS.items() if word in component), ("config.json",))
        return any((self.folder / name).is_file() for name in marks)

    def pinned(self) -> "ModelLocation":
        """Return the same files under a name that holds from any directory, and after the repository moves on."""
        if self.is_local:
            return replace(self, name_or_path=str(Path(self.name_or_path).resolve()), cache_dir=None)
        return replace(self, revision=_snapshot(self.name_or_path, self.revision, self.cache_dir).name)

    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    def file(self, name: str) -> Path | None:
        path = self.folder / name
        if path.is_file():
            return path
        return None if self.is_local else self._fetch(name)

    def weight_files(self) -> WeightFiles:
        """Find the weights, preferring safetensors to the old pickle format. The Hub is asked only once."""
        return self._find_weights() if self.is_local else _hub_weights(self)

    def _find_weights(self) -> WeightFiles:
        outage = None
        # As in diffusers, a pipeline may have a variant of only some of its components.
        variants = (f".{self.variant}", "") if self.variant else ("",)
        stems = _WEIGHT_STEMS[:1] if "_class_name" in self.config() else _WEIGHT_STEMS[1:]
        for variant, extension, stem in product(variants, ("safetensors", "bin"), stems):
            try:
                found = self._weights_named(stem, variant, extension)
            except HubUnreachable as error:
                outage = outage or error
                continue
            if found:
                if outage:
                    log.warning(f"{self}: the Hub cannot be reached, so the cached {found.parts[0].name} is used")
                return found
        present = ", ".join(sorted(path.name for path in self.folder.iterdir()))
        raise outage or ShardtrainError(
            f"{self}: no weights found among {present}. If they have a name like *.fp16.safetensors, "
            "pass --variant fp16."
        )

    def _weights_named(self, stem: str, variant: str, extension: str) -> WeightFiles | None:
        for name in (f"{stem}.{extension}.index{variant}.json", f"{stem}.{extension}{variant}.index.json"):
            if (index := self.folder / name).is_file():
                return WeightFiles(self._parts(index), index, f"{stem}.{extension}.index.json")
        single = self.file(f"{stem}{variant}.{extension}")
        return WeightFiles([single], None, f"{stem}.{extension}") if single else None

    def has_variant(self) -> bool:
        files = self.weight_files()
        return (files.index or files.parts[0]).name != files.plain_name

    def _parts(self, index: Path) -> list[Path]:
        parts, files = [], read_json(index).get("weight_map")
        if not (files and isinstance(files, dict)):
            raise ShardtrainError(f"{index}: has no weight_map")
        for name in sorted(set(map(str, files.values()))):
            part = self.file(name) if Path(name).name == name else None
            if part is None:
                raise ShardtrainError(f"{index}: lists {name}, which is missing")
            parts.append(part)
        return parts

    def _fetch(self, name: str) -> Path | None:
        """Download a file, unless rank 0 has already found that it cannot be had."""
        # By commit, so that the weights are those of the configs even if the branch has moved since.
        commit = _snapshot(self.name_or_path, self.revision, self.cache_dir).name
        key = (self.name_or_path, commit, f"{self.subfolder}/{name}")
        if key in relayed_answers.unavailable:
            if outage := relayed_answers.unavailable[key]:
                raise HubUnreachable(outage)
            return None
        try:
            path = self._download(name, commit)
        except HubUnreachable as error:
            own_answers.unavailable[key] = str(error)
            raise
        if path is None:
            own_answers.unavailable[key] = None
        else:
            own_answers.unavailable.pop(key, None)
        return path

    @grace_period()
    def _download(self, name: str, commit: str) -> Path | None:
        from huggingface_hub import hf_hub_download, is_offline_mode
        from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

        try:
            path = hf_hub_download(
                self.name_or_path, name, subfolder=self.subfolder or None, revision=commit, cache_dir=self.cache_dir
            )
        except RemoteEntryNotFoundError:
            return None
        except OSError as error:
            # With no network, what is not in the cache may well not exist. Otherwise a failure is a failure.
            if isinstance(error, LocalEntryNotFoundError) and is_offline_mode():
                return None
            kind = HubUnreachable if isinstance(error, LocalEntryNotFoundError) else ShardtrainError
            raise kind(f"{self}: could not download {name}: {_summary(error)}") from error
        return Path(path)


@cache
def _hub_weights(location: ModelLocation) -> WeightFiles:
    return location._find_weights()


@cache
def _snapshot(repository: str, revision: str | None, cache_dir: str | None) -> Path:
    """Return the cache's folder for a revision, with the small files in it."""
    if known := relayed_answers.snapshots.get((repository, revision)):
        folder = _repository_folder(repository, cache_dir) / "snapshots" / known.commit
        if folder.is_dir() and all((folder / name).is_file() for name in known.small_files):
            return folder
        folder = _download_snapshot(repository, known.commit, cache_dir)
        if revision != known.commit:
            _remember_branch(folder, revision or "main")
        return folder
    folder = _download_snapshot(repository, revision, cache_dir)
    small = tuple(str(path.relative_to(folder)) for path in folder.rglob("*") if path.suffix in SMALL_SUFFIXES)
    for name in (revision, folder.name):
        own_answers.snapshots[repository, name] = Snapshot(folder.name, small)
    return folder


def _remember_branch(snapshot: Path, branch: str) -> None:
    """Note the branch's commit as a download by its name would have, so that this cache also serves offline."""
    reference = snapshot.parents[1] / "refs" / branch
    with suppress(OSError):
        reference.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(reference) as scratch:
            scratch.write_text(snapshot.name)


def _repository_folder(repository: str, cache_dir: str | None) -> Path:
    from huggingface_hub import constants

    return Path(cache_dir or constants.HF_HUB_CACHE).expanduser().resolve() / f"models--{repository.replace('/', '--')}"


@grace_period()
def _download_snapshot(repository: str, revision: str | None, cache_dir: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError, IncompleteSnapshotError

    if repository.startswith((".", "/", "~")) or Path(repository).exists():
        raise ShardtrainError(f"{repository}: no such folder")
    try:
        return Path(snapshot_download(repository, revision=revision, cache_dir=cache_dir, allow_patterns=_SMALL_FILES))
    except IncompleteSnapshotError as error:
        # Offline, with a cache that diffusers filled: it leaves out folders that no pipeline uses.
        return Path(error.snapshot_path)
    except HFValidationError as error:
        raise ShardtrainError(f"{repository}: no such folder, and not a valid Hub id") from error
    except OSError as error:
        raise ShardtrainError(
            f"{repository}: no such folder, and not available from the Hub ({_summary(error)}). "
            "For a gated or private model, log in with `hf auth login`."
        ) from error


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
