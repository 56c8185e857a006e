"""`shardtrain check-data`."""

import numpy as np
from PIL import Image

from tests.data.colours import jsonl, pictures, png, rows, write
from tests.support.runs import refused, train


def test_all_problems_are_listed_at_once(tmp_path):
    lost = [{"file_name": f"lost-{n}.png", "conditioning_image": "edges/0.png", "text": "a"} for n in range(30)]
    metadata = jsonl(rows()).replace('"007"', "null") + "{\n" + jsonl(lost)
    write(tmp_path, {**pictures(), "images/1.png": b"", "edges/2.png": png(size=(32, 16)), "metadata.jsonl": metadata})
    settings = {"train_data_dir": tmp_path, "sheet": tmp_path / "sheet.png"}
    output = refused(settings, ranks=2, command="check-data")
    for part in (
        "2 of 36 samples are usable",
        "34 problems",
        'row 2: image "images/1.png" is not an image',
        'row 3: image "images/2.png" is 16w x 16h, but conditioning image "edges/2.png" is 32w x 16h',
        "row 4: no caption",
        "row 6: not valid JSON",
        *(f'row {7 + n}: image "lost-{n}.png" not found' for n in range(30)),
    ):
        assert output.count(part) == 1
    assert (tmp_path / "sheet.png").is_file()
    assert '"lost-29.png" not found' in train({**settings, "skip_bad_samples": True}, ranks=1, command="check-data")


def test_buckets_are_counted_and_the_sheet_shows_what_the_model_sees(tmp_path):
    wide = Image.new("RGB", (48, 8), (0, 0, 201))
    wide.paste((200, 0, 0), (8, 0, 40, 8))
    write(tmp_path, {"conditioning/a.png": png(green=100, size=(48, 8)), "images/b.png": png(50, size=(8, 8))})
    write(tmp_path, {"conditioning/b.png": png(green=60)})
    wide.save(tmp_path / "images/a.png")
    settings = {"train_data_dir": tmp_path, "default_caption": "a", "aspect_ratio_buckets": True, "bucket_step": 8}
    output = train({**settings, "sheet": tmp_path / "new/sheet.png"}, ranks=1, command="check-data")
    assert "2 of 2 samples are usable:\n  1 at 16w x 16h, 1 of them enlarged\n  1 at 32w x 8h\n" in output
    sheet = np.asarray(Image.open(tmp_path / "new/sheet.png"))
    areas = [
        (sheet == colour).all(-1).sum() for colour in ((200, 0, 0), (0, 100, 0), (50, 0, 0), (0, 60, 0), (0, 0, 201))
    ]
    # The blue ends are cropped away.
    assert areas == [96 * 24, 96 * 24, 96 * 96, 96 * 96, 0]


def test_the_base_model_decides_what_the_data_needs(base, tmp_path):
    write(tmp_path / "data", pictures("{}.png", None))
    settings = {"train_data_dir": tmp_path / "data", "method": "full", "sheet": tmp_path / "sheet.png"}
    assert "5 problems" in refused(settings, command="check-data")
    settings["pretrained_model_name_or_path"] = base("unconditional")
    assert "5 of 5 samples are usable" in train(settings, ranks=1, command="check-data")


def test_a_caption_file_that_is_not_read_is_pointed_out(tmp_path):
    write(tmp_path, {**pictures("{}.png", None), "metadata.json": "[]"})
    settings = {"train_data_dir": tmp_path, "method": "lora", "default_caption": "a", "sheet": tmp_path / "sheet.png"}
    assert "metadata.json is not read" in train(settings, ranks=1, command="check-data")


def test_two_ranks_report_repeats_leftovers_and_long_captions_once(base, tmp_path):
    files = {"3_cat/a.png": png(), "3_cat/a.txt": "a" * 60, "3_cat/a-masklabel.png": png()}
    write(tmp_path / "data", files | {"1_dog/b.png": png(size=(32, 8)), "1_dog/b.txt": "b" * 70})
    settings = {"train_data_dir": tmp_path / "data", "method": "lora", "folder_repeats": True}
    settings |= {"pretrained_model_name_or_path": base("sd"), "aspect_ratio_buckets": True, "bucket_step": 8}
    output = train({**settings, "sheet": tmp_path / "sheet.png"}, ranks=2, command="check-data")
    for part in (
        "2 of 2 samples are usable:\n  1 at 16w x 16h\n  1 at 32w x 8h\nWith repeats, an epoch has 4.",
        '"3_cat/a-masklabel.png"',
        '2 of 2 captions, at 48 tokens, by text_encoder. The longest has 72: that of "1_dog/b.png"',
    ):
        assert output.count(part) == 1


def test_masked_loss_without_any_mask_is_refused(tmp_path):
    write(tmp_path, pictures("{}.png", None))
    settings = {"train_data_dir": tmp_path, "method": "lora", "default_caption": "a", "masked_loss": True}
    output = refused({**settings, "sheet": tmp_path / "sheet.png"}, command="check-data")
    assert "no image has a mask or an alpha channel" in output
