"""Reference images, from every kind of source."""

import io
import json
import tarfile

import datasets
import pytest
import torch
from PIL import Image

from shardtrain import ShardtrainError
from shardtrain.data.batches import Collator
from shardtrain.data.dataset import load_dataset
from shardtrain.data.fields import reference_field
from shardtrain.data.index.items import BadSamples
from shardtrain.data.sampling.buckets import Bucket
from shardtrain.data.sampling.stream import SampleStream
from tests.support.fields import config_and_fields, mixture_of
from tests.support.models import noise_image

# Each sample's references, as their shades of grey and their sizes.
SAMPLES = {
    "a": [(10, (128, 128))],
    "a_1": [(20, (64, 256)), (30, (64, 64))],
    "b": [(n, (128, 128)) for n in range(40, 51)][:10],
}
EXPECTED = {name: [shade for shade, _ in references] for name, references in SAMPLES.items()}


def png(shade, size=(128, 128)):
    file = io.BytesIO()
    Image.new("L", size, shade).save(file, "PNG")
    return file.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def numbered(pattern, first=0):
    return {pattern.format(name, n): png(*each) for name, own in SAMPLES.items() for n, each in enumerate(own, first)}


def as_folders(folder):
    # The first reference of "a_1" has the name that a second one of "a" would have.
    files = {f"images/{name}.{kind}": content for name in SAMPLES for kind, content in (("png", png(0)), ("txt", name))}
    files |= {
        name.replace("_1_1", "_1"): content for name, content in numbered("reference_images/{}_{}.png", 1).items()
    }
    files |= {"reference_images/a.png": png(10), "reference_images/a_1.png": png(*SAMPLES["a_1"][0])}
    write(folder, files)
    return {"train_data_dir": folder}


def rows(folder):
    write(folder, {"0.png": png(0), **numbered("{}-{}.png")})
    return [("0.png", [f"{name}-{n}.png" for n in range(len(own))], name) for name, own in SAMPLES.items()]


def as_jsonl(folder):
    lines = [{"image": image, "before": own if own[1:] else own[0], "text": text} for image, own, text in rows(folder)]
    write(folder, {"metadata.jsonl": "\n".join(map(json.dumps, lines))})
    return {"train_data_dir": folder, "reference_image_column": "before"}


def as_csv(folder):
    lines = [f'{image},"{own}",{text}' for image, own, text in rows(folder)]
    write(folder, {"metadata.csv": "\n".join(["Image,Reference Images,Text", *lines])})
    return {"train_data_dir": folder}


def as_parquet(folder):
    cells = [[{"bytes": png(*each), "path": None} for each in own] for own in SAMPLES.values()]
    table = {"image": [{"bytes": png(0), "path": None}] * 3, "reference_image": cells, "text": list(SAMPLES)}
    kinds = {
        "image": datasets.Image(),
        "reference_image": datasets.List(datasets.Image()),
        "text": datasets.Value("string"),
    }
    datasets.Dataset.from_dict(table, datasets.Features(kinds)).to_parquet(folder / "train.parquet")
    return {"dataset_name": folder / "train.parquet", "cache_dir": folder / "cache"}


def as_tar(folder):
    files = {f"{name}.{kind}": content for name in SAMPLES for kind, content in (("png", png(0)), ("txt", name))}
    write(folder / "files", files | numbered("{}.reference_image_{}.png", 1))
    with tarfile.open(folder / "0.tar", "w") as tar:
        tar.add(folder / "files", "")
    return {"train_data_dir": folder / "0.tar"}


@pytest.fixture
def edits(pool):
    def loaded(most=10, **settings):
        config, fields = config_and_fields(pairs=False, **{"resolution": 128, **settings})
        fields = (*fields, reference_field(config, most))
        dataset = load_dataset(config, fields, 0, pool, skip_bad=False)
        stream = SampleStream(mixture_of(dataset, fields, config), [], 0, 1)
        return dataset, [Collator(fields, "bilinear")(stream.visits(range(n, n + 1)), 1).raw for n in range(8)]

    return loaded


@pytest.mark.parametrize("layout", [as_folders, as_jsonl, as_csv, as_parquet, as_tar])
def test_every_source_gives_the_references_in_order_and_in_their_own_shapes(layout, edits, tmp_path):
    dataset, batches = edits(**layout(tmp_path))
    assert {
        raw["caption"][0]: [round(255 * each.mean().item()) for each in raw["reference"]] for raw in batches
    } == EXPECTED
    square = (128, 128)
    assert set(dataset.buckets) == {Bucket(square, 1, own) for own in ((square,), ((64, 256), square), (square,) * 10)}


def test_a_reference_of_the_images_shape_stays_aligned_with_it(edits, tmp_path):
    write(tmp_path, {"metadata.jsonl": json.dumps({"image": "0.png", "reference": ["0.png", "1.png"], "text": ""})})
    noise_image(0, (300, 128)).save(tmp_path / "0.png")
    noise_image(1, (64, 256)).save(tmp_path / "1.png")
    _, batches = edits(train_data_dir=tmp_path, center_crop=False, random_flip=True)
    assert len({raw["image"].sum().item() for raw in batches}) > 4
    assert all(torch.equal(raw["image"], raw["reference"][0]) for raw in batches)
    assert len({raw["reference"][1][..., 0].sum().item() for raw in batches}) == 2, "whole, and mirrored with the image"


def test_the_fingerprint_covers_the_references_and_their_order(edits, tmp_path):
    settings = as_jsonl(tmp_path)
    before = edits(**settings)[0].fingerprint
    write(tmp_path, {"b-0.png": png(41), "b-1.png": png(40)})
    assert edits(**settings)[0].fingerprint != before


def test_each_fault_is_named(edits, tmp_path):
    lines = [
        {"image": "0.png", "reference_image": own, "text": ""} for own in ([], ["0.png"] * 3, ["0.png", "1.png"], 7)
    ]
    write(tmp_path / "rows", {"0.png": png(0), "metadata.jsonl": "\n".join(map(json.dumps, lines))})
    with pytest.raises(BadSamples) as caught:
        edits(most=2, train_data_dir=tmp_path / "rows")
    assert [problem.partition(", ")[2] for problem in caught.value.problems] == [
        "row 1: no reference image",
        'row 2: image "0.png" has 3 reference images, and the model takes 2',
        'row 3: reference image "1.png" not found',
        'row 4: reference image "7" not found',
    ]
    files = ("images/a.png", "images/b.png", "reference_images/a_1.png", "reference_images/a_01.jpg")
    write(tmp_path / "folders", dict.fromkeys(files, png(0)))
    with pytest.raises(BadSamples, match=r'(?s)"a.png" has several reference images of one name.*"b.png" has no ref'):
        edits(train_data_dir=tmp_path / "folders", default_caption="")


def test_a_run_without_references_points_out_a_folder_of_them(load, said, tmp_path):
    load(as_folders(tmp_path)["train_data_dir"], pairs=False, default_caption="")
    assert '"reference_images/a.png" is trained on as an image' in said()


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_references_in_several_columns_come_in_the_order_of_the_flag(edits, tmp_path, kind):
    write(tmp_path, {f"{shade}.png": png(shade) for shade in (0, 10, 20, 30)})
    table = {"image": ["0.png"] * 2, "style": ["20.png", None], "person": ["10.png", "30.png"], "text": ["two", "one"]}
    source = {"train_data_dir": tmp_path}
    if kind == "parquet":
        cells = {
            name: [each and {"bytes": (tmp_path / each).read_bytes()} for each in table[name]]
            for name in table
            if name != "text"
        }
        kinds = datasets.Features({**dict.fromkeys(cells, datasets.Image()), "text": datasets.Value("string")})
        datasets.Dataset.from_dict(table | cells, kinds).to_parquet(tmp_path / "train.parquet")
        source = {"dataset_name": tmp_path / "train.parquet", "cache_dir": tmp_path / "cache"}
    elif kind == "csv":
        datasets.Dataset.from_dict(table).to_csv(tmp_path / "metadata.csv")
    else:
        datasets.Dataset.from_dict(table).to_json(tmp_path / "metadata.jsonl")
    _, batches = edits(**source, reference_image_column=("person", "style"))
    found = {raw["caption"][0]: [round(255 * each.mean().item()) for each in raw["reference"]] for raw in batches}
    assert found == {"two": [10, 20], "one": [30]}
    with pytest.raises(ShardtrainError, match="stile"):
        edits(**source, reference_image_column=("person", "stile"))
