"""A UNet or transformer in a single file, read under the names that diffusers has for its weights.

diffusers' own converters say where each weight goes. They rename weights, and split and reorder their rows. So they
are run here on the rows' numbers instead of on their values, and no weight is read until it is asked for.
"""

import re
from bisect import bisect_right
from collections.abc import Collection
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardtrain.export.model_files import stored_spec
from shardtrain.sharding.weights.lazy import LazyTensor, Weights, file_weights
from shardtrain.utils.errors import ShardtrainError, first_few
from shardtrain.utils.tensorfile import TensorSpec

_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
_QUANTISED = re.compile(r"(^|\.)(scaled_fp8|scale_weight|weight_scale\w*|comfy_quant|absmax|qweight|quant_state)\b")
_ADAPTER = re.compile(r"\.lora[._](A|B|up|down)\b")
_USE_THE_ORIGINAL = "Pass the model's bf16, fp16 or unscaled fp8 file. To save memory, add --quantize_frozen."
# Z-Image's original files have this weight, which is never used.
_UNUSED = ("norm_final.weight",)
# ComfyUI's mark for a transformer that has the weights of another, and is run in a different way.
_TIMELESS_REFERENCES = "__index_timestep_zero__"
# diffusers splits the first layer of each of Flux's single blocks as if it had this many rows.
_FLUX_FUSED_ROWS = 7 * 3072


class Rows(NamedTuple):
    """The rows of a stored tensor that make one of the model's weights, in their order."""

    key: str
    numbers: torch.Tensor


class DenoiserFile:
    """A file that holds all of `model` and nothing else. Checking that reads only its header."""

    def __init__(self, path: Path, model: Any) -> None:
        self._path, self._model = path, model
        whole = _opened(path)
        prefix = next((each for each in _PREFIXES if any(key.startswith(each) for key in whole)), "")
        # Tensors with no values are notes to a loader, such as `v_pred`.
        self.marks = {key.removeprefix(prefix) for key, tensor in whole.items() if 0 in tensor.shape}
        held = {key: tensor for key, tensor in whole.items() if 0 not in tensor.shape}
        self._stored = {key.removeprefix(prefix): tensor for key, tensor in held.items() if key.startswith(prefix)}
        # A whole checkpoint also has a VAE and text encoders.
        self.other_parts = sorted({key.partition(".")[0] for key in held if not key.startswith(prefix)})
        self._refuse_other_kinds([key for key in whole if key.startswith(prefix)])
        self._state = model.state_dict()
        self._needed = {name for name, _ in model.named_parameters()}
        self._rows = self._find_rows()
        self._check_fit()
        self.suits_stock_loader = self._suits_stock_loader(held)

    def specs(self) -> dict[str, TensorSpec]:
        return {name: self.spec(name) for name in self._rows}

    def spec(self, name: str) -> TensorSpec:
        key, numbers = self._rows[name]
        stored = stored_spec(self._stored[key])
        return TensorSpec(stored.dtype, (len(numbers), *stored.shape[1:]) if stored.shape else ())

    def read(self, name: str) -> torch.Tensor:
        key, numbers = self._rows[name]
        first, last = int(numbers.min()), int(numbers.max())
        values = self._stored[key].read(slice(first, last + 1))
        values = values.to(torch.bfloat16) if values.itemsize == 1 and values.is_floating_point() else values
        return values[numbers - first] if values.ndim else values

    def _refuse_other_kinds(self, keys: list[str]) -> None:
        if scales := list(filter(_QUANTISED.search, keys)):
            raise ShardtrainError(
                f"{self._path} is quantised with scales ({first_few(scales, 2)}). {_USE_THE_ORIGINAL}"
            )
        if any(map(_ADAPTER.search, keys)):
            raise ShardtrainError(f"{self._path} is a LoRA, not a whole denoiser: see --lora_model_name_or_path")

    def _find_rows(self) -> dict[str, Rows]:
        if self._needed <= self._stored.keys():
            return {key: Rows(key, torch.arange(_row_count(tensor))) for key, tensor in self._stored.items()}
        kind, names = type(self._model).__name__, {key: key for key in self._stored}
        stretched: Collection[str] = ()
        if kind == "UNet2DConditionModel":
            names = {_PREFIXES[0] + key: key for key in names}
        elif kind == "FluxTransformer2DModel":
            # Newer versions of ComfyUI save these as weights.
            names = {re.sub(r"((query|key)_norm)\.weight$", r"\1.scale", key): key for key in names}
            stretched = {key for key in names if re.match(r"single_blocks\.\d+\.linear1\.", key)}
        try:
            found = _trace(self._model, {name: self._stored[key] for name, key in names.items()}, stretched)
        except (LookupError, ValueError, RuntimeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else "its keys are not those of one"
            raise self._misfit(f"{cause}, and has {first_few(sorted(self._stored), 2) or 'no tensors'}") from error
        return {name: Rows(names[key], numbers) for name, (key, numbers) in found.items()}

    def _check_fit(self) -> None:
        self._rows = {name: rows for name, rows in self._rows.items() if name in self._state}
        problems = [f"{name} is missing" for name in sorted(self._needed - self._rows.keys())]
        for name, spec in self.specs().items():
            if not spec.is_float and self._state[name].is_floating_point():
                raise ShardtrainError(f"{self._path} is quantised: {name} is of {spec.dtype}. {_USE_THE_ORIGINAL}")
            if spec.shape != (wanted := tuple(self._state[name].shape)):
                problems.append(f"{name} has shape {list(spec.shape)} instead of {list(wanted)}")
        if _TIMELESS_REFERENCES in self.marks and not self._model.config.get("zero_cond_t"):
            problems.append("it is marked as taking references at timestep zero, as Qwen-Image-Edit-2511 does")
        # What is left over may be scales of an unknown kind, or the blocks of a larger model.
        surplus = self._stored.keys() - {rows.key for rows in self._rows.values()} - set(_UNUSED)
        if problems := problems + [f"it has no place for {key}" for key in sorted(surplus)]:
            raise self._misfit(first_few(problems, 3))

    def _suits_stock_loader(self, held: Weights) -> bool:
        """Say whether `from_single_file` finds the weights too. It takes each class in only some of the layouts."""
        try:
            _converter(self._model)
            return held.keys() == self._state.keys() or self._needed <= _trace(self._model, held).keys()
        except (LookupError, ValueError, RuntimeError):
            return False

    def _misfit(self, cause: str) -> ShardtrainError:
        return ShardtrainError(
            f"{self._path} does not fit the base model's {type(self._model).__name__}: {cause}. "
            "Pass the model that it was tuned from as --pretrained_model_name_or_path."
        )


def _opened(path: Path) -> Weights:
    if path.suffix == ".gguf":
        raise ShardtrainError(f"{path} is a GGUF file, whose weights are quantised. {_USE_THE_ORIGINAL}")
    if path.suffix != ".safetensors":
        raise ShardtrainError(f"{path}: a denoiser is a folder, a Hub id or a .safetensors file")
    return file_weights(path)


def _row_count(tensor: LazyTensor) -> int:
    return tensor.shape[0] if tensor.shape else 1


def _converter(model: Any) -> Any:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    if (entry := SINGLE_FILE_LOADABLE_CLASSES.get(type(model).__name__)) is None:
        raise ValueError("diffusers has no converter for this class")
    return partial(entry["checkpoint_mapping_fn"], config=dict(model.config))


def _trace(model: Any, stored: Weights, stretched: Collection[str] = ()) -> dict[str, Rows]:
    """Run diffusers' converter on tensors of one column, in which every row of the file has a number of its own."""
    keys, starts = list(stored), list(accumulate(map(_row_count, stored.values()), initial=0))

    def numbered(key: str, start: int) -> torch.Tensor:
        rows = _row_count(stored[key])
        length = _FLUX_FUSED_ROWS if key in stretched else rows
        return (start + torch.arange(length) * rows // length).view(-1, *[1] * (len(stored[key].shape) - 1))

    found = {}
    for name, column in _converter(model)(checkpoint=dict(zip(keys, map(numbered, keys, starts), strict=True))).items():
        # The UNet's converter gives None for some of what a file lacks.
        if column is None:
            continue
        numbers = column.flatten().unique_consecutive()
        owner = bisect_right(starts, int(numbers.min())) - 1
        if column.is_floating_point() or len(column) != column.numel() or numbers.max() >= starts[owner + 1]:
            raise ValueError(f"{name} is not made of the rows of one tensor")
        found[name] = Rows(keys[owner], numbers - starts[owner])
    return found
