"""A sample is a set of named fields, which the run's family and method list. Everything below is keyed by them."""

from dataclasses import dataclass
from typing import NamedTuple

from shardtrain.config.options import is_changed
from shardtrain.config.schema import TrainConfig

# The picture to be learned, which every run has. It decides a sample's bucket and crop.
IMAGE = "image"
# The text that a folder's .txt files supply.
CAPTION = "caption"


class Column(NamedTuple):
    """This says where a table has a field."""

    flag: str
    header: str
    # If the user has named the column it must be there. Otherwise the usual other names for it are tried too.
    is_named: bool
    usual: tuple[str, ...] = ()

    @staticmethod
    def of(settings: object, flag: str, *usual: str) -> "Column":
        """Take the header from the field `flag` of a settings dataclass."""
        return Column(flag, getattr(settings, flag), is_changed(settings, flag), usual)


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


@dataclass(frozen=True, kw_only=True)
class TextField(Field):
    # Texts to choose from that replace the data's own.
    fixed: tuple[str, ...] | None = None
    default: str | None = None
    # The share of visits at which it is replaced by the empty text.
    dropout: float = 0.0


Fields = tuple[Field, ...]


def image_field(config: TrainConfig, encoder: str | None = None) -> PictureField:
    column = Column.of(config, "image_column", "file_name", "filename")
    return PictureField(name=IMAGE, label="image", column=column, encoder=encoder)


def caption_field(config: TrainConfig, encoder: str | None = None) -> TextField:
    return TextField(
        name=CAPTION,
        label="caption",
        column=Column.of(config, "caption_column", "caption", "captions", "prompt"),
        encoder=encoder,
        fixed=None if config.instance_prompt is None else (config.instance_prompt,),
        default=config.default_caption,
        dropout=config.proportion_empty_prompts,
    )


def picture_fields(fields: Fields) -> list[PictureField]:
    return [field for field in fields if isinstance(field, PictureField)]


def extra_pictures(fields: Fields) -> list[PictureField]:
    """List the picture fields that come with the image."""
    return [field for field in picture_fields(fields) if field.name != IMAGE]


def text_fields(fields: Fields) -> list[TextField]:
    return [field for field in fields if isinstance(field, TextField)]


def texts_to_read(fields: Fields) -> list[TextField]:
    """List the text fields that the data itself must supply."""
    return [field for field in text_fields(fields) if field.fixed is None]


def image_column(fields: Fields) -> Column:
    return next(field.column for field in fields if field.name == IMAGE)
