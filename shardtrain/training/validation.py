"""Validation: when it is due, and where its images go."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image
from safetensors.torch import load_file

from shardtrain.data.buckets import nearest_bucket
from shardtrain.data.images import centred, decode, framed, to_image
from shardtrain.data.samples import BadPicture, PictureFile
from shardtrain.data.sheet import contact_sheet
from shardtrain.data.stream import Visit
from shardtrain.data.workers import Workers
from shardtrain.methods.method import Method
from shardtrain.runtime.errors import ShardtrainError
from shardtrain.runtime.seeds import derive_seed
from shardtrain.sharding.loading import materialize, overwrite, set_storage_dtypes
from shardtrain.sharding.weights import LazyTensor
from shardtrain.training.held_out import held_out_loss
from shardtrain.training.output import VALIDATION
from shardtrain.training.progress import Duration
from shardtrain.training.sampling import Request, Sampler
from shardtrain.training.state import TrainState

Case = tuple[str, Image.Image | None]
SHEET = "contact-sheet.png"


def validation_cases(method: Method) -> list[Case]:
    """Each prompt with its conditioning image, cut as a training image would be."""
    config = method.config
    prompts, paths = list(config.validation_prompt), list(config.validation_image)
    if not config.num_validation_images:
        return []
    if not method.family.tokenizers:
        return [("", None)]
    if not method.needs().conditioning or not (prompts or paths):
        return [(prompt, None) for prompt in prompts]
    if not (prompts and paths) or (len(prompts) != len(paths) and 1 not in (len(prompts), len(paths))):
        raise ShardtrainError(
            f"{len(prompts)} --validation_prompt and {len(paths)} --validation_image: "
            "give as many of each, or one of either"
        )
    images = []
    for path in paths:
        picture = PictureFile((Path(),), path)
        try:
            image = decode(picture)
        except BadPicture as error:
            raise ShardtrainError(
                f'--validation_image "{path}" {error}{picture.hint() if str(error) == "not found" else ""}'
            ) from error
        size = (config.resolution, config.resolution)
        if config.aspect_ratio_buckets:
            size = nearest_bucket(image.size, config.resolution, config.bucket_step)
        images.append(to_image(framed(image, centred(image.size, size), config.image_interpolation_mode)))
    return [(prompts[i % len(prompts)], images[i % len(images)]) for i in range(max(len(prompts), len(images)))]


class Validator:
    def __init__(
        self,
        method: Method,
        cases: list[Case],
        held_out: list[Visit],
        duration: Duration,
        workers: Workers,
        report: Callable[[int, Image.Image], None],
    ) -> None:
        config = self._config = method.config
        self._method = method
        self._cases = cases
        self._held_out = held_out
        self._world = workers.world
        self._report = report
        self._sampler = Sampler(method.family, workers.world, workers.stop)
        self._last_step = duration.total_steps
        epochs = config.validation_epochs
        self._interval = epochs * duration.steps_per_epoch if epochs else config.validation_steps

    def due(self, step: int) -> bool:
        """The last step is left to `run_on_result`."""
        if step == 0:
            return self._config.validate_at_start
        return step % self._interval == 0 and step < self._last_step

    def metrics(self, state: TrainState) -> dict[str, float]:
        """The held-out loss, when it is due."""
        step = state.progress.step
        if not self._held_out or not (self.due(step) or step == self._last_step):
            return {}
        return {"validation_loss": held_out_loss(state, self._held_out, self._world)}

    def run(self, state: TrainState) -> None:
        if self._cases:
            with state.averaged():
                self._sampler.from_models(state.models, self._requests(state.progress.step))
            self._write_sheet(state.progress.step)

    def run_on_result(self, state: TrainState) -> Path | None:
        """Validate the files that the run has left, and return the contact sheet. This is the end of `state`."""
        if not self._cases:
            return None
        run, step = Path(self._config.output_dir), state.progress.step
        if state.models.layout.validation_mode == "sharded":
            self._read_result_into(state, run)
            with state.parallel.computing():
                self._sampler.from_models(state.models, self._requests(step))
        else:
            state.release()
            requests, pipeline = self._requests(step), None
            with self._world.channel.together():
                if self._world.rank < len(requests):
                    pipeline = self._method.load_result(run, self._base_pipeline).to(self._world.device)
            self._sampler.from_pipeline(pipeline, requests)
        self._write_sheet(step)
        return self._folder(step) / SHEET

    def _base_pipeline(self, given: dict[str, Any]) -> Any:
        family, models = self._method.family, dict(given)
        for name in (family.denoiser, *family.encoders):
            if name not in models:
                blueprint = family.blueprint(name)
                set_storage_dtypes(blueprint.model, frozen=family.storage_dtype(name))
                materialize(blueprint, self._world.device)
                models[name] = blueprint.model
        return family.make_pipeline(models, {name: family.base.tokenizer(name) for name in family.tokenizers})

    def _read_result_into(self, state: TrainState, run: Path) -> None:
        """No stock loader can load a model that one device cannot hold, so each rank reads its own rows."""
        weights = state.weights()
        for export in state.exports:
            folder = run / export.folder if self._method.leaves_pipeline else run
            stem = Path(export.filename).stem
            for path in [*folder.glob(export.filename), *folder.glob(f"{stem}-*-of-*.safetensors")]:
                for key, tensor in load_file(path).items():
                    if key in export.keys:
                        unscaled = tensor / export.scales[key] if key in export.scales else tensor
                        overwrite(weights[export.keys[key]], LazyTensor.of(unscaled))

    def _folder(self, step: int) -> Path:
        return Path(self._config.output_dir, VALIDATION, f"step-{step}")

    def _requests(self, step: int) -> list[Request]:
        config, folder = self._config, self._folder(step)
        folder.mkdir(parents=True, exist_ok=True)
        return [
            # The same seeds at every step, so that what changes between sheets is the model.
            Request(
                prompt,
                image,
                image.size if image else (config.resolution, config.resolution),
                derive_seed(config.run_seed, "validation", case, index),
                folder / f"prompt-{case}-image-{index}.png",
                config.validation_inference_steps,
            )
            for case, (prompt, image) in enumerate(self._cases)
            for index in range(config.num_validation_images)
        ]

    def _write_sheet(self, step: int) -> None:
        def write() -> None:
            made = (Image.open(request.path).convert("RGB") for request in self._requests(step))
            rows = [
                (
                    prompt or f"step {step}",
                    [
                        *([image] if image else []),
                        *(next(made) for _ in range(self._config.num_validation_images)),
                    ],
                )
                for prompt, image in self._cases
            ]
            sheet = contact_sheet(rows)
            sheet.save(self._folder(step) / SHEET)
            self._report(step, sheet)

        self._world.channel.on_main(write)
