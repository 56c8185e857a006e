"""The `shardtrain` command. Each command imports what it needs, so that `--help` and mistakes are instant."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from shardtrain import __version__
from shardtrain.commands import cache, gather, sample, train
from shardtrain.commands.libraries import quiet_libraries
from shardtrain.commands.settings import import_plugins, read_settings
from shardtrain.commands.status import command as status
from shardtrain.config.options import BY_SPELLING
from shardtrain.config.parsing import add_training_flags
from shardtrain.distributed.faults.failure import exit_with
from shardtrain.utils.errors import ShardtrainError, did_you_mean
from shardtrain.utils.log import show_messages_of_rank_zero
from shardtrain.utils.terminal import printable_message

_TAKE_SETTINGS = ("train", "sample", "plan", "check-data", "doctor")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # Without the usage, which for training is two screens long.
        raise ShardtrainError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> None:
    show_messages_of_rank_zero()
    argv = sys.argv[1:] if argv is None else argv
    try:
        if argv and argv[0] in _TAKE_SETTINGS:
            import_plugins(argv[1:])
        arguments, unknown = _parser().parse_known_args(argv)
        if unknown:
            flag = unknown[0].partition("=")[0]
            known = [f"--{name}" for name in (BY_SPELLING if "config" in arguments else vars(arguments))]
            raise ShardtrainError(f'unknown argument "{flag}"{did_you_mean(flag, known)}')
        arguments.run(arguments)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:  # noqa: BLE001 - every failure ends here, to be printed by one rank
        exit_with(error)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="shardtrain", description="Train diffusers models sharded across devices with PyTorch FSDP.")
    parser.add_argument("--version", action="version", version=f"shardtrain {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: object, summary: str, usage: str | None = None) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
        added.set_defaults(run=run)
        return added

    settings = "%(prog)s [--config FILE] [--SETTING VALUE ...]"
    add_training_flags(command("train", train.run, "Train, alone or under torchrun, srun or accelerate.", settings))

    gather.add_flags(command("gather", gather.run, "Turn a checkpoint or a LoRA into files for diffusers or ComfyUI."))

    summary = "Make the same samples with several checkpoints and the base, and score them."
    sample.add_flags(command("sample", sample.run, summary, "%(prog)s RUN_OR_CHECKPOINT... [--SETTING VALUE ...]"))

    status.add_flags(command("status", status.run, "Show how far runs have come, and whether their jobs are alive."))

    inspect = command("inspect", _inspect, "Print what a checkpoint holds, and verify it.")
    inspect.add_argument("checkpoint", type=Path, help="A checkpoint, or a run's folder for its newest.")

    summary = "List every problem in the training data, and show samples."
    check_data = command("check-data", _check_data, summary, settings)
    check_data.add_argument(
        "--sheet", type=Path, default=Path("data-samples.png"), help="Where to write the contact sheet (%(default)s)."
    )
    add_training_flags(check_data)

    plan = command("plan", _plan, "Say whether a run fits, what would make it fit, and its hours and disk.", settings)
    plan.add_argument("--device_memory", required=True, help="The memory of one device, such as 80GiB.")
    plan.add_argument("--devices", type=int, help="Look at this many alone; by default at 1 to 512.")
    plan.add_argument("--devices_per_node", type=int, help="By default all of them, up to 8.")
    plan.add_argument("--num_samples", type=int, help="The size of the data, which is then not read.")
    plan.add_argument("--doctor_report", type=Path, help="A doctor.json to take speeds and bandwidths from.")
    plan.add_argument("--intra_node_bandwidth", type=float, help="The bus bandwidth within a node, in GB/s (300).")
    plan.add_argument("--inter_node_bandwidth", type=float, help="The bus bandwidth across nodes, in GB/s (50).")
    plan.add_argument("--all_layouts", action="store_true", help="Also list each layout's memory and traffic.")
    add_training_flags(plan)

    cache.add_flags(command("cache", cache.run, "List what the disk cache holds, or prune it."))

    summary = (
        "Check the devices, network and shared folder of a job, under its launcher. With "
        "--pretrained_model_name_or_path, compare how training and the stock pipeline drive that model instead. The "
        "report goes to --output_dir (doctor-output)."
    )
    add_training_flags(command("doctor", _doctor, summary, settings))

    demo = command("demo", _demo, "Train a miniature ControlNet on two sharded CPU ranks. Needs no download.")
    demo.add_argument("--output_dir", type=Path, default=Path("demo-output"), help="Where to write (demo-output).")
    return parser


def _check_data(arguments: argparse.Namespace) -> None:
    settings = read_settings(arguments)
    quiet_libraries()
    from shardtrain.commands.check_data import check_data
    from shardtrain.distributed.world import leave

    check_data(settings, arguments.sheet)
    leave()


def _plan(arguments: argparse.Namespace) -> None:
    from shardtrain.export.writer import parse_size

    settings, memory = read_settings(arguments), parse_size(arguments.device_memory)
    for name in ("devices", "devices_per_node", "num_samples", "intra_node_bandwidth", "inter_node_bandwidth"):
        if (value := getattr(arguments, name)) is not None and not 0 < value < 1e15:
            raise ShardtrainError(f"--{name} must be more than 0, and less than 1e15")
    if arguments.device_memory.strip().isdecimal():
        raise ShardtrainError("--device_memory needs a unit")
    quiet_libraries()
    from shardtrain.commands.plan.hardware import Hardware
    from shardtrain.commands.plan.report import report

    links = (arguments.doctor_report, arguments.intra_node_bandwidth, arguments.inter_node_bandwidth)
    hardware = Hardware(memory, arguments.devices, arguments.devices_per_node, *links)
    print(*report(settings, hardware, arguments.num_samples, all_layouts=arguments.all_layouts), sep="\n")


def _inspect(arguments: argparse.Namespace) -> None:
    from shardtrain.commands.inspect import inspect
    from shardtrain.export.gather import open_checkpoint

    for line in inspect(open_checkpoint(arguments.checkpoint)):
        print(printable_message(line), flush=True)


def _doctor(arguments: argparse.Namespace) -> None:
    # Not the folder of a config's run, which is no place for a check.
    settings, folder = read_settings(arguments), Path(getattr(arguments, "output_dir", "doctor-output"))
    if (others := settings.keys() - {"output_dir"}) and "pretrained_model_name_or_path" not in others:
        raise ShardtrainError(f"--{min(others)} is for the check of a model: pass --pretrained_model_name_or_path")
    quiet_libraries()
    from shardtrain.commands.doctor.run import doctor, doctor_for_model
    from shardtrain.distributed.world import leave

    passed = doctor_for_model(settings, folder) if others else doctor(folder)
    leave()
    if not passed:
        sys.exit(1)


def _demo(arguments: argparse.Namespace) -> None:
    quiet_libraries()
    from shardtrain.demo.run import run_demo

    run_demo(arguments.output_dir)
