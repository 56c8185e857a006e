"""The named fields of a sample, as the run's family and method declare them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

from shardtrain.config.options import OPTIONS
from shardtrain.config.schema import TrainConfig
from shardtrain.utils.seeds import uniform

# The picture to be learned, which every run has. It decides a sample's bucket and crop.
IMAGE = "image"
# The text that a folder's .txt files supply.
CAPTION = "caption"
# The pictures that an editing model is shown.
REFERENCE = "reference"
# The picture that weights the loss at each position.
MASK = "mask"
# The picture of a pair that is not preferred.
REJECTED = "rejected"
# The picture that a ControlNet, or a denoiser's further channels, are given.
CONDITIONING = "conditioning"
# The part that is to be inpainted, and the image without it.
HOLE, MASKED = "inpaint_mask", "masked"
# What kind of condition a Union ControlNet is given.
MODE = "control_mode"
# It is 0 where a sample's conditions are dropped, and otherwise 1.
KEPT = "kept"
# As many as Flux.2's authors allow.
MOST_REFERENCES = 10


class Column(NamedTuple):
    """The place of a field in a table."""

    flag: str
    header: str
    # A header other than the default must be there. For the default, the usual other names are tried too.
    is_named: bool
    usual: tuple[str, ...] = ()
    # The headers of further columns, for a field that is a list.
    others: tuple[str, ...] = ()
    # If set, the column is read only where the image's has this header, and is required there.
    needed_with: str | None = None

    @staticmethod
    def of(settings: object, flag: str, *usual: str) -> "Column":
        """Take the header from the field `flag` of a settings dataclass."""
        header, *others = [value] if isinstance(value := getattr(settings, flag), str) else value
        return Column(flag, header, not OPTIONS[flag].is_default(value), usual, tuple(others))


@dataclass(frozen=True, kw_only=True)
class Field:
    name: str
    # Messages call it this.
    label: str
    column: Column
    # The name of one of the family's encoders. With none, the loss gets the field as it is.
    encoder: str | None = None
    # The fields that the encoder reads after this one, as an editing model's text encoder reads the image.
    encoder_also_reads: tuple[str, ...] = ()

    @property
    def encoder_inputs(self) -> tuple[str, ...]:
        return (self.name, *self.encoder_also_reads)

    @property
    def is_read(self) -> bool:
        """Whether it is taken from the source."""
        return True

    def as_read(self) -> Self:
        """Return the field without what only matters after it is read, so that runs can share an index."""
        return replace(self, encoder=None, encoder_also_reads=())

    def encoder_calls(self, inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
        """Return the inputs of each call of the encoder, given the values of `encoder_inputs`."""
        return [tuple(inputs)]

    def joined(self, encodings: list[dict[str, Any]]) -> dict[str, Any]:
        """Make the field's encoding of the results of those calls."""
        return encodings[0]


@dataclass(frozen=True, kw_only=True)
class PictureField(Field):
    # Whether it gets the image's resize, crop and flip. If not, it is cut from its own centre, to the same size.
    shares_crop: bool = True
    # A folder of files that are named like the images, in place of a column, and the flag that sets it.
    folder: str | None = None
    folder_flag: str | None = None
    # The pipeline's argument for it, the pictures to validate with, and the flag that lists them.
    pipeline_argument: str | None = None
    validation_paths: tuple[str, ...] = ()
    validation_flag: str | None = None
    # Whether a sample may lack it.
    is_optional: bool = False
    # The name of what makes it from the image, in which case no source is asked for it.
    transform: str | None = None
    # Whether it may have another shape than the image. It is then cut from its own centre.
    takes_any_shape: bool = False
    # Whether only its size matters, as for the image of a run that makes its own. It is then grey.
    is_blank: bool = False
    # If set, it is cut to a square of this side as CLIP's image processor would, and the image stands in for a lacking
    # one. It needs `shares_crop` off.
    side: int | None = None
    # Whether it has a time axis, and the frames of the sample's clip.
    follows_clip: bool = False
    # The field whose picture it shows, or the image's if a sample lacks that. No source is asked for it either.
    made_from: str | None = None
    # The part that is erased: the sample's hole, or all but that.
    erases: Literal["hole", "rest"] | None = None
    # The grey level of that part, and of the whole where conditions are dropped. With None, it stays even then.
    fill: float | None = None

    @property
    def is_read(self) -> bool:
        return not (self.transform or self.made_from)

    def as_read(self) -> Self:
        return replace(super().as_read(), pipeline_argument=None, validation_paths=(), validation_flag=None, side=None)


@dataclass(frozen=True, kw_only=True)
class MaskField(PictureField):
    """A picture of one channel. Where a sample has no mask, its image's alpha channel stands in."""


@dataclass(frozen=True, kw_only=True)
class HoleField(PictureField):
    """A mask of one channel that is true in the hole. For a sample that has none, one of `kinds` is drawn."""

    kinds: tuple[str, ...]

    def as_read(self) -> Self:
        return replace(super().as_read(), kinds=())


@dataclass(frozen=True, kw_only=True)
class ReferenceField(PictureField):
    """A list of pictures. Each part of its encoding is a list too.

    A picture of the image's shape shares its crop, so that the two stay aligned. Any other keeps a shape of its own.
    """

    most: int
    # If set, each is instead rounded to multiples of this, and scaled to fit on a white canvas of the image's size.
    letterbox: int | None = None

    def encoder_calls(self, inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
        return [(picture, *inputs[1:]) for picture in inputs[0]]

    def joined(self, encodings: list[dict[str, Any]]) -> dict[str, Any]:
        return {part: [encoding[part] for encoding in encodings] for part in encodings[0]}


@dataclass(frozen=True, kw_only=True)
class VideoField(PictureField):
    """A clip in the image's place. Its pixels have a time axis after their channels."""

    # A clip has one of these numbers of frames.
    lengths: tuple[int, ...]
    fps: float
    # Whether an image counts as a clip of one frame.
    takes_images: bool = True
    # Whether what a file holds decides that it is a clip. If not, only GIF, MP4 and Matroska can be.
    by_content: bool = True
    # Whether the run makes its own clips. They then have the longest length, and only a first frame is read.
    is_generated: bool = False


class TagRules(NamedTuple):
    """The rules for shuffling and dropping a caption's tags at each use, as in kohya's scripts."""

    shuffles: bool
    dropout: float
    # So many tags at the start stay as they are.
    kept: int

    @staticmethod
    def of(config: TrainConfig) -> "TagRules | None":
        rules = TagRules(config.shuffle_caption, config.caption_tag_dropout_rate, config.keep_tokens)
        return rules if rules.shuffles or rules.dropout else None

    def applied(self, caption: str, seed: int) -> str:
        tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
        places = [place for place in range(self.kept, len(tags)) if uniform(seed, "tag dropout", place) >= self.dropout]
        if self.shuffles:
            places.sort(key=lambda place: uniform(seed, "tag order", place))
        return ", ".join([*tags[: self.kept], *(tags[place] for place in places)])


@dataclass(frozen=True, kw_only=True)
class TextField(Field):
    # Texts to choose from that replace the data's own.
    fixed: tuple[str, ...] | None = None
    default: str | None = None
    # The share of visits at which it is replaced by the empty text.
    dropout: float = 0.0
    tags: TagRules | None = None

    def as_read(self) -> Self:
        return replace(super().as_read(), dropout=0.0, tags=None)


@dataclass(frozen=True, kw_only=True)
class ModeField(TextField):
    """One of several names. A batch has their numbers."""

    names: tuple[str, ...]
    # Each source's mode, or None if a column has it, with the transform that makes its conditioning images, if any.
    transforms: tuple[tuple[str | None, str | None], ...] = ()

    def as_read(self) -> Self:
        return replace(super().as_read(), transforms=())

    def find(self, text: str) -> str | None:
        """Return the mode with this name, in any case, or with this number."""
        numbered = {spelling: name for at, name in enumerate(self.names) for spelling in (str(at), f"{at}.0")}
        return (numbered | {name.casefold(): name for name in self.names}).get(text.strip().casefold())

    def complaint(self) -> str:
        return f"is none of the modes {', '.join(self.names)}"


@dataclass(frozen=True, kw_only=True)
class DropoutField(Field):
    """Whether a visit keeps its conditions."""

    # They are dropped if the draw that also decides on an empty caption falls in this range.
    span: tuple[float, float]

    @property
    def is_read(self) -> bool:
        return False


Fields = tuple[Field, ...]


def image_field(config: TrainConfig, encoder: str | None = None) -> PictureField:
    column = Column.of(config, "image_column", "file_name", "filename")
    return PictureField(name=IMAGE, label="image", column=column, encoder=encoder)


def video_field(config: TrainConfig, usual_fps: float, encoder: str | None = None) -> VideoField:
    column = Column.of(config, "image_column", "video", "video_file_name", "file_name", "filename")
    lengths, fps = config.num_frames, config.fps or usual_fps
    reading: dict[str, Any] = {"lengths": lengths, "fps": fps, "by_content": config.reading_version > 1}
    return VideoField(name=IMAGE, label="video", column=column, encoder=encoder, **reading)


def reference_field(config: TrainConfig, most: int, encoder: str | None = None) -> ReferenceField:
    return ReferenceField(
        name=REFERENCE,
        label="reference image",
        column=Column.of(config, "reference_image_column", "reference_images", "reference_file_names", "reference"),
        encoder=encoder,
        folder=config.reference_data_dir,
        folder_flag="reference_data_dir",
        pipeline_argument="image",
        validation_paths=config.validation_image,
        validation_flag="validation_image",
        most=most,
    )


def with_mask(fields: Fields, config: TrainConfig) -> Fields:
    if not config.masked_loss:
        return fields
    column = Column.of(config, "mask_column", "mask_image", "mask_path")
    is_optional = not ("mask_column" in config.given or config.mask_data_dir)
    folder: dict[str, Any] = {"folder": config.mask_data_dir, "folder_flag": "mask_data_dir"}
    return (*fields, MaskField(name=MASK, label="mask", column=column, is_optional=is_optional, **folder))


def asks_for_references(config: TrainConfig) -> bool:
    """Say whether the user has told where reference images are, which a family that can do without them needs."""
    return bool(config.reference_data_dir) or "reference_image_column" in config.given


def caption_field(config: TrainConfig, encoder: str | None = None) -> TextField:
    return TextField(
        name=CAPTION,
        label="caption",
        column=Column.of(config, "caption_column", "caption", "captions", "prompt"),
        encoder=encoder,
        fixed=None if config.instance_prompt is None else (config.instance_prompt,),
        default=config.default_caption,
        dropout=config.proportion_empty_prompts,
        tags=TagRules.of(config),
    )


def fields_to_read(fields: Fields) -> Fields:
    return tuple(field.as_read() for field in fields if field.is_read)


def by_column(fields: Fields) -> Fields:
    """Give each further column of references a field of its own, which is how sources read them."""
    further = (
        replace(field, name=f"{field.name}|{header}", column=Column(field.column.flag, header, is_named=True))
        for field in fields
        for header in field.column.others
    )
    return (*fields, *further)


def picture_fields(fields: Fields) -> list[PictureField]:
    return [field for field in fields if isinstance(field, PictureField)]


def extra_pictures(fields: Fields) -> list[PictureField]:
    """List the picture fields that come with the image."""
    return [field for field in picture_fields(fields) if field.name != IMAGE]


def has_blank_image(fields: Fields) -> bool:
    """Say whether only the image's size matters, so that a sample may lack it."""
    return any(field.is_blank for field in picture_fields(fields))


def video_among(fields: Fields) -> VideoField | None:
    return next((field for field in fields if isinstance(field, VideoField)), None)


def references_among(fields: Fields) -> ReferenceField | None:
    return next((field for field in fields if isinstance(field, ReferenceField)), None)


def text_fields(fields: Fields) -> list[TextField]:
    return [field for field in fields if isinstance(field, TextField)]


def texts_to_read(fields: Fields) -> list[TextField]:
    """List the text fields that the data itself must supply."""
    return [field for field in text_fields(fields) if field.fixed is None]


def image_column(fields: Fields) -> Column:
    return next(field.column for field in fields if field.name == IMAGE)


def has_dropout(fields: Fields) -> bool:
    return any(isinstance(field, DropoutField) for field in fields)
