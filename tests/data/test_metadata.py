"""Folders with a metadata file, as people really save it."""

import csv
import io
import json
import logging
import unicodedata
from pathlib import Path

import pytest

from shardtrain import ShardtrainError
from shardtrain.utils.log import log
from shardtrain.utils.text import MAX_LINE_CHARACTERS, decode_lines
from tests.data.colours import CAPTIONS, EXPECTED, jsonl, pictures, png, rows, seen, write

HEADER = "file_name,conditioning_image,text"


def table(records, **dialect):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(records[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(records)
    return file.getvalue()


CSV, JSONL = table(rows()), jsonl(rows())


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path, pictures())


@pytest.mark.parametrize("place", ["", "train/"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.jsonl", JSONL),
        ("metadata.csv", CSV),
        ("Metadata.CSV", CSV),
        ("metadata.tsv", table(rows(), delimiter="\t")),
        ("train.jsonl", jsonl(rows("image"))),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_pairs_are_aligned_and_conditioning_files_are_not_samples(load, tmp_path, place, name, content):
    write(tmp_path / place, {**pictures(), name: content})
    assert seen(load(tmp_path)) == EXPECTED


@pytest.mark.parametrize(("name", "text"), [("metadata.csv", CSV), ("metadata.jsonl", JSONL)], ids=["csv", "jsonl"])
@pytest.mark.parametrize(
    "saved",
    {
        "BOM": lambda text: text.encode("utf-8-sig"),
        "UTF-16": lambda text: text.encode("utf-16"),
        "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
        "UTF-16 big-endian": lambda text: text.encode("utf-16-be"),
        "Windows-1252": lambda text: text.encode("cp1252"),
        "CRLF": lambda text: text.replace("\n", "\r\n"),
        "CR": lambda text: text.replace("\n", "\r"),
        "blank rows": lambda text: "\n" + text.replace("\n", "\n \n"),
        "no last newline": str.rstrip,
        "Ctrl-Z": lambda text: text + "\x1a",
        "header case": lambda text: text.replace("file_name", " File Name ").replace("text", "TEXT"),
        "backslashes": lambda text: text.replace("/", "\\\\" if text[0] == "{" else "\\"),
        "hard spaces": lambda text: text.replace("a red", "a\xa0red"),
    }.items(),
    ids=lambda pair: pair[0],
)
def test_ordinary_files_give_the_result_of_clean_ones(load, folder, name, text, saved):
    assert seen(load(write(folder, {name: saved[1](text)}))) == EXPECTED


@pytest.mark.parametrize(
    "content",
    {
        "semicolons": table(rows(), delimiter=";"),
        "tabs": table(rows(), delimiter="\t"),
        "all quoted": table(rows(), quoting=csv.QUOTE_ALL),
        "Excel's sep line": "sep=;\n" + table(rows(), delimiter=";"),
        "title": "My pictures, 2024\n\n" + CSV,
        "a title like a header": "Image,,\n" + CSV,
        "empty cells after": CSV.replace("\n", ",,\n") + ",,,,\n",
        "pandas' index": table([{"": n, **row} for n, row in enumerate(rows())]),
        "commas in another header": table([{**row, "a, b, c, d, e, f": ""} for row in rows()], delimiter=";"),
        "spaces after commas": CSV.replace(".png,", ".png, "),
        "two files joined": table(rows()[:2]) + "\ufeff" + table(rows()[2:]),
    }.items(),
    ids=lambda pair: pair[0],
)
def test_spreadsheets(load, folder, content):
    assert seen(load(write(folder, {"metadata.csv": content[1]}))) == EXPECTED


@pytest.mark.parametrize(
    ("cell", "captions"),
    [
        ("null", ("null",)),
        ("1e5", ("1e5",)),
        ("two\nlines", ("two\nlines",)),
        ("[sketch]", ("[sketch]",)),
        ("['a cat', \"it's, here\"]", ("a cat", "it's, here")),
        ("['a cat'\n 'a dog']", ("a cat", "a dog")),
        ('["caf\\u00e9 \\ud83d\\ude00"]', ("café 😀",)),
    ],
)
def test_csv_captions(load, folder, cell, captions):
    write(folder, {"metadata.csv": table([{**rows()[0], "text": cell}])})
    assert seen(load(folder)) == [(0, 0, captions)]


@pytest.mark.parametrize(
    ("value", "captions"),
    [('["a", "b"]', ("a", "b")), ("1.50", ("1.50",)), ('""', ("",)), ("null", ("x",)), ("NaN", ("x",)), ("[]", ("x",))],
)
def test_json_captions(load, folder, value, captions):
    write(folder, {"metadata.jsonl": f'{{"file_name": "images/0.png", "text": {value}}}'})
    assert seen(load(folder, pairs=False, default_caption="x")) == [(0, None, captions)]


@pytest.mark.parametrize(("on_disk", "written"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_spaces_and_accents_in_paths(load, tmp_path, on_disk, written):
    name = "my photos/café 1.PNG"
    record = {"file_name": unicodedata.normalize(written, name), "text": "a"}
    write(tmp_path, {unicodedata.normalize(on_disk, name): png(3), "metadata.jsonl": jsonl([record])})
    assert seen(load(tmp_path, pairs=False)) == [(3, None, ("a",))]


@pytest.mark.parametrize(
    ("caption", "encoding"),
    [
        ("красный круг", "cp1251"),
        ("赤い円です", "cp932"),
        ("duży żółw", "cp1250"),
        ("café", "mac_roman"),
        ("café", "cp850"),
    ],
)
def test_other_code_pages_are_mentioned_and_can_be_named(load, folder, caption, encoding, caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    write(folder, {"metadata.csv": table([{**rows()[0], "text": caption}]).encode(encoding)})
    assert seen(load(folder, metadata_encoding=encoding)) == [(0, 0, (caption,))]
    with caplog.at_level(logging.WARNING, log.name):
        try:
            load(folder)
        except ShardtrainError as error:
            log.warning(error)
    assert "metadata.csv" in caplog.text
    assert "--metadata_encoding" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("caption", ["café", "50€\n", "©2024", "mañana", "½ cup", "ÀÉÎÕÜ", "!!!???", ""])
def test_short_captions_are_never_misread(caption, encoding):
    assert "".join(decode_lines(caption.encode(encoding), Path("a.txt"), None, advice="")) == caption


def test_reading_as_windows_1252_is_announced(load, folder, caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    with caplog.at_level(logging.WARNING, log.name):
        load(write(folder, {"metadata.csv": CSV.encode("cp1252")}))
    assert 'read as Windows-1252. If "café" looks wrong' in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("csv", f"{HEADER}\n\nimages/0.png,edges/0.png,a cat, sitting\n", "row 3: more cells than the header"),
        ("csv", f'{HEADER}\nimages/0.png,edges/0.png,"a\nimages/1.png,edges/1.png,b\n', "row 2: a double quote"),
        ("csv", f"{HEADER}\nimages/0.png,edges/0.png,\n", 'row 2: no caption for "images/0.png"'),
        ("csv", f"{HEADER},Text\nimages/0.png,edges/0.png,a,b\n", "could mean any of the columns"),
        ("csv", "images/0.png,edges/0.png,image\nimages/1.png,edges/1.png,b\n", "no header row"),
        ("csv", "file_name,text\nimages/0.png,a\n", "Name the right one with --conditioning_image_column"),
        ("csv", HEADER, "no rows of data"),
        ("csv", "", "The file is empty"),
        ("csv", CSV.encode("utf-16")[:-1], "neither Unicode nor cp1252 text, or damaged"),
        ("jsonl", JSONL + '{"file_name": "ima', "row 6: not valid JSON"),
        ("jsonl", JSONL + "3\n", "row 6: expected a JSON object"),
        ("jsonl", JSONL + '{"a":' * 50_000, "row 6: not valid JSON"),
        ("jsonl", f"[{JSONL}", "its array does not end where the file does"),
        ("jsonl", '{\n"file_name": "images/0.png"\n}', "this is one JSON object"),
        ("jsonl", JSONL.replace('"NA"', '"NA", "Text": "b"'), 'row 3: "text" is given twice'),
        ("jsonl", JSONL.replace('"NA"', '{"en": "a"}'), "row 3: the caption is neither text"),
        ("jsonl", JSONL.replace('"NA"', '"cut \\ud83d"'), "row 3: the caption has half of a character"),
        ("jsonl", JSONL.replace("images/1.png", "images\\frog.png"), "row 2: JSON needs the backslashes"),
        ("jsonl", JSONL.replace('"edges/1.png"', "[]"), "row 2: expected the path of an image"),
        ("jsonl", JSONL.replace("edges/1.png", "edges/1.PNG"), 'not found (did you mean "edges/1.png"?)'),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 45 else "",
)
def test_what_is_ambiguous_names_file_row_and_cause(refusal, folder, name, content, message):
    found = refusal(write(folder, {f"metadata.{name}": content}))
    assert f"metadata.{name}" in found
    assert message in found


def test_a_numbered_neighbour_is_not_suggested(refusal, folder):
    write(folder, {"metadata.jsonl": JSONL.replace("edges/1.png", "edges/11.png")})
    assert 'row 2: conditioning image "edges/11.png" not found\n' in refusal(folder)


def test_the_line_limit(load, refusal, folder):
    write(folder, {"metadata.csv": table([{**rows()[0], "text": "a" * (MAX_LINE_CHARACTERS - 100)}])})
    assert len(seen(load(folder))[0][2][0]) == MAX_LINE_CHARACTERS - 100
    write(folder, {"metadata.csv": table([{**rows()[0], "text": "a" * MAX_LINE_CHARACTERS}])})
    assert "line 2: longer than the limit of 1,000,000 characters" in refusal(folder)
    # These are sparse, and too large to read.
    for start, line in ((b"image,text\n", 2), (b"image", 1), ("image".encode("utf-16"), 1)):
        with (folder / "metadata.csv").open("wb") as file:
            file.write(start)
            file.truncate(1 << 40)
        assert f"line {line}: longer than the limit" in refusal(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["metadata.json", "metadata.jsonl"])
def test_an_array_of_rows_is_read(load, folder, name, encoding):
    array = json.dumps(rows(), indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert seen(load(write(folder, {name: array.encode(encoding)}))) == EXPECTED


def test_a_valid_escape_in_a_files_name_means_what_it_says(load, folder):
    (folder / "images/1.png").rename(folder / "images/a\nb.png")
    assert seen(load(write(folder, {"metadata.jsonl": JSONL.replace("images/1", "images/a\\nb")}))) == EXPECTED


def test_column_flags(load, refusal, folder):
    write(folder, {"metadata.jsonl": jsonl({**row, "text": "no"} for row in rows("target", "source", "prompt"))})
    flags = {"image_column": "target", "conditioning_image_column": "source"}
    assert seen(load(folder, **flags, caption_column="prompt")) == EXPECTED
    assert "among target, source, prompt, text" in refusal(folder, **flags, caption_column="promt", default_caption="")


def test_the_column_names_of_imagefolder(load, folder):
    write(folder, {"metadata.jsonl": jsonl(rows(conditioning="conditioning_image_file_name", caption="caption"))})
    assert seen(load(folder)) == seen(load(dataset_name=folder)) == EXPECTED


def test_a_metadata_file_of_any_name(load, folder, monkeypatch):
    write(folder, {"lists/mine.jsonl": JSONL, "lists/images/0.png": png(99)})
    assert seen(load(folder, jsonl_for_train=folder / "lists/mine.jsonl")) == EXPECTED
    monkeypatch.chdir(folder)
    write(folder, {"other/mine.jsonl": JSONL.replace("edges/", f"{folder}/edges/")})
    assert seen(load(jsonl_for_train="other/mine.jsonl")) == EXPECTED


def test_two_metadata_files_are_refused(refusal, folder):
    assert "metadata.csv and metadata.jsonl" in refusal(write(folder, {"metadata.csv": CSV, "metadata.jsonl": JSONL}))


def test_conditioning_from_a_folder(load, folder):
    write(
        folder, {"metadata.jsonl": jsonl({"file_name": f"./images/{n}.png", "text": c} for n, c in enumerate(CAPTIONS))}
    )
    assert seen(load(folder, conditioning_data_dir=folder / "edges")) == EXPECTED


def test_max_train_samples_chooses_by_the_seed(load, folder):
    write(folder, {"metadata.jsonl": JSONL})
    chosen = [seen(load(folder, max_train_samples=3, seed=seed)) for seed in (0, 0, 1, 2, 3)]
    assert all(len(set(subset)) == 3 and set(subset) < set(EXPECTED) for subset in chosen)
    assert chosen[0] == chosen[1]
    assert len(set(map(tuple, chosen))) > 1
    assert seen(load(folder, max_train_samples=100)) == EXPECTED


@pytest.mark.parametrize("content", ['[{"id": 1},', '{"data": []}', '[{"file_path": "0.png"}]'])
def test_another_tools_metadata_json_is_pointed_out_and_stops_nothing(load, said, tmp_path, content):
    files = {"0.png": png(), "metadata.json": content}
    assert len(load(write(tmp_path / "other", files), pairs=False, default_caption="a")) == 1
    assert "metadata.json is not read. Only an array of rows" in said()
