"""One folder of samples: their names and seeds, and the pictures that are kept beside them."""

from pathlib import Path

from PIL import Image

from shardtrain.config.schema import TrainConfig
from shardtrain.training.evaluation.cases import Case
from shardtrain.training.evaluation.record import CaseFiles
from shardtrain.training.evaluation.sampling import Request
from shardtrain.training.evaluation.scores import Scored, Scorer
from shardtrain.utils.errors import explain_os_errors
from shardtrain.utils.files import atomic_write
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.seeds import derive_seed


def requests_by_case(
    cases: list[Case], config: TrainConfig, seed: int, folder: Path, suffix: str
) -> list[list[Request]]:
    """Ask for the same seeds in every folder, so that what changes between them is the model."""
    return [
        [
            Request(
                case,
                derive_seed(seed, "validation", number, index),
                folder / f"prompt-{number}-image-{index}{suffix}",
                config.validation_inference_steps,
            )
            for index in range(config.num_validation_images)
        ]
        for number, case in enumerate(cases)
    ]


def write_companions(by_case: list[list[Request]], scored: Scored, scorer: Scorer) -> list[CaseFiles]:
    """Write the conditions and the closest pictures of the data, and return what the record says of each case."""
    closest, described = {name: iter(crops) for name, crops in scored.closest.items()}, []
    for number, requests in enumerate(by_case):
        case, paths = requests[0].case, [request.path for request in requests]
        conditions = [
            write_picture(picture, paths[0].with_name(f"prompt-{number}-condition-{index}.png"))
            for index, picture in enumerate(case.shown())
        ]
        matches = {
            name: [
                write_picture(
                    scorer.thumbnail(next(crops)), path.with_name(f"prompt-{number}-closest-{place}-{index}.png")
                )
                for index, path in enumerate(paths)
            ]
            for place, (name, crops) in enumerate(closest.items())
        }
        described.append(CaseFiles(case.prompt, conditions, [path.name for path in paths], matches))
    return described


def write_picture(picture: Image.Image, path: Path) -> str:
    """Write a PNG file, and return its name."""
    note_progress()
    with explain_os_errors(f"cannot write {path}"), atomic_write(path) as scratch:
        picture.save(scratch, "PNG")
    return path.name
