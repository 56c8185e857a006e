"""The frozen components that a checkpoint names, which may have moved since it was written."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path

from shardtrain.checkpoint.manifest import PipelineRecipe
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log
from shardtrain.utils.model_location import ModelLocation

DENOISERS = ("unet", "transformer", "transformer_2")
EXPERTS = {"high": "transformer", "low": "transformer_2"}
# The components that a run can take from elsewhere than its base model, besides its denoiser.
_REPLACEABLE = ("vae", "tokenizer")

# Given a component's name and where the base model has it, this returns the denoiser to take instead.
DenoiserFinder = Callable[[str, ModelLocation], ModelLocation]


def located_recipe(
    checkpoint: Checkpoint,
    root: Path,
    base_model: str | None,
    find_denoiser: DenoiserFinder | None,
    wanted: Collection[str] | None = None,
) -> PipelineRecipe:
    """Return the recipe with the `wanted` components, by default all, where they are now. `root` will be written."""
    recipe, settings = checkpoint.manifest.pipeline, checkpoint.manifest.run_config
    if recipe is None:
        raise ShardtrainError(f"{checkpoint.path} does not describe a pipeline")
    # The frozen component that the run took from --denoiser_name_or_path.
    outside = (name for name, at in recipe.copies.items() if name in DENOISERS and at.name_or_path != recipe.base)
    own_denoiser = next(outside, None) if settings.get("denoiser_name_or_path") else None
    if find_denoiser and not own_denoiser:
        raise ShardtrainError(
            f"--denoiser_name_or_path: {checkpoint.path} needs no denoiser from outside its base model"
        )
    # Even when only a denoiser from elsewhere is read, the base model's own must not be replaced.
    protected = [Path(base_path).resolve()] if (base_path := base_model or recipe.base) else []
    copies = {}
    for folder in recipe.copies if wanted is None else wanted:
        if (location := recipe.copies.get(folder)) is None:
            raise ShardtrainError(f"{checkpoint.path} does not say where its {folder} is")
        if folder == own_denoiser and find_denoiser:
            revision, cache_dir = None if base_model else settings.get("revision"), settings.get("cache_dir")
            base = ModelLocation(base_model or str(recipe.base), "", revision, location.variant, cache_dir)
            base = _with_usable_cache(base)
            _folder_of(base, "the base model", "--base_model")
            location = find_denoiser(folder, base.component(folder))
        elif location.name_or_path != recipe.base:
            # A component that came from elsewhere does not move with the base model.
            if folder not in (*_REPLACEABLE, own_denoiser):
                raise ShardtrainError(f"{checkpoint.path} takes its {folder} from {location}, outside the base model")
            log.warning(f"the {folder} is copied from {location}, which the checkpoint names")
        elif base_model:
            location = replace(location, name_or_path=base_model, revision=None)
        copies[folder] = location = _with_usable_cache(location)
        if folder == own_denoiser:
            source = _folder_of(location, "the denoiser, or the conversion of its file,", "--denoiser_name_or_path")
        else:
            source = _folder_of(location, "the base model", "--base_model")
        is_of_base = location.name_or_path in (base_model, recipe.base)
        if is_of_base and not replace(location, subfolder="").file("model_index.json"):
            raise ShardtrainError(f"{location.name_or_path} is not a pipeline. Name the base model with --base_model.")
        protected += [source, source.parent]
    check_not_in(root, protected)
    return replace(recipe, copies=copies)


def check_not_in(root: Path, base_folders: Iterable[Path]) -> None:
    if root.resolve() in base_folders:
        raise ShardtrainError(f"{root} is the base model: choose another --output_dir")


def _with_usable_cache(location: ModelLocation) -> ModelLocation:
    """Drop a cache folder that is not one here: another machine's checkpoint must not decide where downloads go."""
    if location.cache_dir and not any(Path(location.cache_dir).glob("models--*")):
        return replace(location, cache_dir=None)
    return location


def _folder_of(location: ModelLocation, what: str, flag: str) -> Path:
    try:
        return location.folder.resolve()
    except ShardtrainError as error:
        raise ShardtrainError(f"{error}. If {what} has moved, pass {flag}.") from error
