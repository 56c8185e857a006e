"""This module finds the files of a model, in a local folder or in a repository on the Hugging Face Hub."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.files import read_json
from shardtrain.utils.heartbeat import grace_period

# Configs and tokenizers. Weights are fetched by name, since repositories hold them in several forms.
_SMALL_FILES = ["*.json", "*.txt", "*.model"]
_WEIGHT_STEMS = ("diffusion_pytorch_model", "model", "pytorch_model")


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
        """Return a local folder with the configs and tokenizer files."""
        if self.is_local:
            return Path(self.name_or_path, self.subfolder)
        return _snapshot(self.name_or_path, self.revision, self.cache_dir) / self.subfolder

    def component(self, name: str) -> "ModelLocation":
        """Return a pipeline's component. Early repositories keep all components at the top."""
        return replace(self, subfolder=name) if (self.folder / name).is_dir() else self

    def pinned(self) -> "ModelLocation":
        """Return the same files under a name that holds from any directory, and after the repository moves on."""
        if self.is_local:
            return replace(self, name_or_path=str(Path(self.name_or_path).resolve()), cache_dir=None)
        commit = _snapshot(self.name_or_path, self.revision, self.cache_dir).name
        return replace(self, revision=commit)

    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    def file(self, name: str) -> Path | None:
        path = self.folder / name
        if path.is_file():
            return path
        return None if self.is_local else self._download(name)

    def weight_files(self) -> WeightFiles:
        """Find the weights, preferring safetensors to the old pickle format."""
        variant = f".{self.variant}" if self.variant else ""
        is_diffusers = "_class_name" in self.config()
        for extension in ("safetensors", "bin"):
            for stem in _WEIGHT_STEMS[:1] if is_diffusers else _WEIGHT_STEMS[1:]:
                for name in (
                    f"{stem}.{extension}.index{variant}.json",
                    f"{stem}.{extension}{variant}.index.json",
                ):
                    if (index := self.folder / name).is_file():
                        return WeightFiles(self._parts(index), index, f"{stem}.{extension}.index.json")
                if single := self.file(f"{stem}{variant}.{extension}"):
                    return WeightFiles([single], None, f"{stem}.{extension}")
        if self.variant:
            # As in diffusers, a pipeline may have a variant of only some of its components.
            return replace(self, variant=None).weight_files()
        present = ", ".join(sorted(path.name for path in self.folder.iterdir()))
        raise ShardtrainError(
            f"{self}: no weights found among {present}. If they have a name like *.fp16.safetensors, "
            "pass --variant fp16."
        )

    def has_variant(self) -> bool:
        files = self.weight_files()
        return (files.index or files.parts[0]).name != files.plain_name

    def _parts(self, index: Path) -> list[Path]:
        parts = []
        for name in sorted(set(read_json(index).get("weight_map", {}).values())):
            part = self.file(name) if Path(name).name == name else None
            if part is None:
                raise ShardtrainError(f"{index}: lists {name}, which is missing")
            parts.append(part)
        return parts

    @grace_period()
    def _download(self, name: str) -> Path | None:
        from huggingface_hub import hf_hub_download, is_offline_mode
        from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

        try:
            path = hf_hub_download(
                self.name_or_path,
                name,
                subfolder=self.subfolder or None,
                revision=self.revision,
                cache_dir=self.cache_dir,
            )
        except RemoteEntryNotFoundError:
            return None
        except OSError as error:
            # With no network, what is not in the cache may well not exist. Otherwise a failure is a failure.
            if isinstance(error, LocalEntryNotFoundError) and is_offline_mode():
                return None
            raise ShardtrainError(f"{self}: could not download {name}: {_summary(error)}") from error
        return Path(path)


@cache
@grace_period()
def _snapshot(repository: str, revision: str | None, cache_dir: str | None) -> Path:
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
