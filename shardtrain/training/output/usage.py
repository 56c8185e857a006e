"""The Python that users are shown for making a sample with a run's result."""

from shardtrain.config.schema import TrainConfig
from shardtrain.data.fields import MODE, HoleField, ModeField, PictureField, ReferenceField
from shardtrain.data.index.items import each_of
from shardtrain.data.media.transforms import TRANSFORMS
from shardtrain.data.samples import is_image_name
from shardtrain.methods.method import Method
from shardtrain.training.evaluation.cases import Case, given_fields, paths_in, sample_size, with_mode

_FIT, _IMAGE = "from PIL.ImageOps import fit", "from PIL import Image"


def usage(config: TrainConfig, method: Method, cases: list[Case], result: str) -> str:
    """Return Python that loads the result and makes a sample with it, as the first validation case does."""
    prompt = next(iter(config.validation_prompt), method.example_prompt() or "a photo")
    case, fields = cases[0] if cases else Case(prompt, {}, sample_size(config)), method.fields
    arguments = method.call_arguments(prompt, *case.size)
    if config.validation_inference_steps:
        arguments["num_inference_steps"] = config.validation_inference_steps
    for modes in (field for field in fields if isinstance(field, ModeField)):
        arguments[MODE] = case.pictures.get(MODE, modes.names.index(modes.transforms[0][0] or modes.names[0]))
        fields = with_mode(fields, modes.names[arguments[MODE]])
    pictures = _Pictures(case, max(config.num_frames, default=1), given_fields(fields))
    written = [f"{name}={value!r}" for name, value in arguments.items()] + pictures.arguments()
    first, *loading = (line for line in method.usage(result) if line != "import torch")
    call = method.family.sample_code.format(f"pipeline({', '.join(written)})")
    imports = dict.fromkeys(pictures.imports)
    return "\n".join(
        ["import torch", first, *imports, *loading, *method.family.preparing_code(), *pictures.steps, call]
    )


class _Pictures:
    """The code that loads a case's pictures. Writing the arguments adds to `imports` and to `steps`."""

    def __init__(self, case: Case, frames: int, fields: list[PictureField]) -> None:
        self._case, self._frames, self._fields = case, frames, fields
        self.imports: list[str] = []
        self.steps: list[str] = []

    def arguments(self) -> list[str]:
        return [f"{field.pipeline_argument}={self._value(field)}" for field in self._fields]

    def _value(self, field: PictureField) -> str:
        default = f"{field.made_from or field.name}.{'mp4' if field.follows_clip else 'png'}"
        paths, size = paths_in(next(iter(field.validation_paths), default), field), self._case.size
        if isinstance(field, HoleField) and not field.validation_paths:
            return self._box(field)
        if field.follows_clip:
            return self._clip(field, paths[0])
        self.imports.append("from diffusers.utils import load_image")
        loads = [f"load_image({path!r})" for path in paths]
        if isinstance(field, ReferenceField) and not field.letterbox:
            given = each_of(self._case.pictures.get(str(field.pipeline_argument)))
            loads = list(map(self._fitted, loads, [picture.size for picture in given] or [size] * len(loads)))
        elif not (field.side or isinstance(field, ReferenceField)):
            loads = [self._fitted(loads[0], size)]
        if field.transform:
            self.steps.append(f"photo = {loads[0]}")
            return self._transformed(field.transform, "photo")
        return f"[{', '.join(loads)}]" if loads[1:] else loads[0]

    def _box(self, field: PictureField) -> str:
        """Make the middle the hole, for want of a mask's file."""
        name, (width, height) = str(field.pipeline_argument), self._case.size
        self.imports.append(_IMAGE)
        self.steps.append(f"{name} = Image.new('RGB', {(width, height)})")
        self.steps.append(f"{name}.paste('white', {(width // 4, height // 4, width * 3 // 4, height * 3 // 4)})")
        self.steps += [f"{name} = [{name}] * {self._frames}"] * field.follows_clip
        return name

    def _clip(self, field: PictureField, path: str) -> str:
        name, size = str(field.pipeline_argument), self._case.size
        if is_image_name(path) and not path.lower().endswith(".gif"):
            self.imports.append("from diffusers.utils import load_image")
            self.steps.append(f"{name} = [{self._fitted(f'load_image({path!r})', size)}] * {self._frames}")
        else:
            self.imports += ["from itertools import islice", "import av"]
            frames = f"islice(av.open({path!r}).decode(video=0), {self._frames})"
            self.steps.append(f"{name} = [{self._fitted('frame.to_image()', size)} for frame in {frames}]")
        hole = next((other for other in self._fields if isinstance(other, HoleField) and other is not field), None)
        if field.transform:
            made = self._transformed(field.transform, "frame")
        elif hole and field.is_optional:
            made = "Image.new('RGB', frame.size, 'gray')"
        else:
            return name
        if not hole:
            return f"[{made} for frame in {name}]"
        self.imports.append(_IMAGE)
        pairs = f"zip({name}, {hole.pipeline_argument})"
        return f"[Image.composite({made}, frame, hole.convert('L')) for frame, hole in {pairs}]"

    def _fitted(self, picture: str, size: tuple[int, int]) -> str:
        """Cut a picture as training does. Some pipelines would stretch it, and others keep its size."""
        self.imports.append(_FIT)
        return f"fit({picture}, {size})"

    def _transformed(self, name: str, picture: str) -> str:
        transform = TRANSFORMS[name]
        self.imports += transform.imports
        return transform.code(picture, transform.usual_strength())
