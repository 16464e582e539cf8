"""The `worldmodel` command. Heavy imports wait until the arguments have been understood."""

import argparse
import errno
import importlib
import io
import logging
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from worldmodel import InputError, TrainingError, __version__

STAGE_COMMANDS = {
    "fit-model": ("model", "learn the world model from the logs"),
    "fit-controller": ("controller", "train a controller inside the world model"),
    "finetune": ("finetune", "fine-tune the world model for the decision"),
    "evaluate": ("evaluate", "judge the controller on the test split, and draw the report"),
}
STUDIES = ["calibration", "control", "paper", "policies", "safety", "width"]
CONFIG_HELP = "a YAML file, or a preset: sepsis, icu-sepsis, gymic, ventilator, plant, ..."
DISK_FULL = "the disk is full. Finished stages are kept: make room, and run the command again."
OVERRIDES = "Any config key can be set here too, as in --data.path=stays.csv."


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="worldmodel",
        description="Learn a controller from logs, and judge it on held-out ones.",
        epilog="Research software, not a medical device.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name, help=summary, description=summary, epilog=OVERRIDES, allow_abbrev=False
        )
        optional = {"nargs": "?", "default": "sepsis"} if name == "run" else {}
        command.add_argument("config", metavar="CONFIG", help=CONFIG_HELP, **optional)  # type: ignore[arg-type]
        command.add_argument("--seed", type=int, metavar="N", help="seed of the split and training")
        return command

    for name, (_, summary) in {"run": ("", "run every stage"), **STAGE_COMMANDS}.items():
        command = add(name, summary)
        command.add_argument("--out", type=Path, required=True, metavar="DIR", help="run folder")
        command.add_argument("--overwrite", action="store_true", help="replace finished stages")
    add("check", "read and summarise the logs without training")
    simulate = add("simulate", "write logs from a built-in process")
    simulate.add_argument("--episodes", type=int, metavar="N", help="default: the preset's")
    simulate.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help=".csv or .parquet"
    )
    simulate.add_argument("--overwrite", action="store_true", help="replace the file")
    simulate.add_argument("--annotations", type=Path, metavar="FILE", help="also write these")

    def writing(name: str, summary: str, kind: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        if name != "init":
            command.add_argument("folder", type=Path, metavar="DIR", help="run folder")
        if name in ("init", "recommend"):
            command.add_argument("table", metavar="TABLE", help="a file, a folder or a quoted glob")
        command.add_argument("--out", type=Path, required=True, metavar="FILE", help=kind)
        command.add_argument("--overwrite", action="store_true", help="replace the file")
        return command

    init = writing("init", "propose a config for a table", ".yaml")
    init.add_argument(
        "--data.decimal", choices=".,", dest="decimal", help="if 1,250 could be either"
    )
    advise = writing("recommend", "write an action for each row of a table", ".csv or .parquet")
    advise.add_argument("--seed", type=int, default=0, metavar="N", help="of the policy's draws")
    writing("export", "write the policy as one ONNX file", ".onnx")
    annotate = writing(
        "annotate", "list the annotations that would narrow the intervals most", ".csv"
    )
    annotate.add_argument("--count", type=int, default=100, metavar="N", help="default: 100")

    summary = "measure the product against known truth, over many seeds"
    study = commands.add_parser("study", help=summary, description=summary)
    study.add_argument("name", choices=STUDIES)
    study.add_argument("--out", type=Path, required=True, metavar="DIR", help="resumes if stopped")
    study.add_argument("--seeds", type=int, metavar="N", help="default: the study's own")
    study.add_argument("--workers", type=int, metavar="N", help="default: one for each core")
    study.add_argument("--gymic", type=Path, metavar="DIR", help="a checkout of akiani/gym-sepsis")
    return parser


def split_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Set apart each `--key=value` or `--key value` that is not one of the command's options."""
    own = {"--out", "--seed", "--episodes", "--overwrite", "--help", "--version"}
    own |= {"--annotations", "--count", "--seeds", "--workers", "--gymic"}
    kept, overrides, rest = [], {}, iter(arguments)
    for argument in rest:
        key, equals, value = argument.partition("=")
        if not key.startswith("--") or key in own:
            kept.append(argument)
            continue
        if not equals and (value := next(rest, "--")).startswith("--"):
            raise InputError(f"{key} needs a value, as in {key}=VALUE.")
        overrides[key.removeprefix("--")] = value
    return kept, overrides


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit with 0 when done, 2 on bad input, and 1 if a stage could not finish."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    notes, handler = logging.getLogger("worldmodel"), logging.StreamHandler()
    notes.setLevel(logging.INFO)
    notes.addHandler(handler)
    # TensorBoard's thread hands a failed write on to this one, which reports it once.
    hook = threading.excepthook
    threading.excepthook = lambda failed: issubclass(failed.exc_type, OSError) or hook(failed)
    try:
        kept, overrides = split_overrides(sys.argv[1:] if arguments is None else arguments)
        _dispatch(build_parser().parse_args(kept), overrides)
    except (InputError, TrainingError, OSError) as error:
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        print(f"error: {DISK_FULL if is_full else error}", file=sys.stderr)
        return 1 if isinstance(error, TrainingError) else 2
    except KeyboardInterrupt:
        print("Interrupted. Finished stages are kept.", file=sys.stderr)
        return 130
    finally:
        notes.removeHandler(handler)
        threading.excepthook = hook
    return 0


def _deliver(options: argparse.Namespace, overrides: dict[str, str]) -> None:
    from worldmodel.pipeline import delivery

    decimal = overrides.pop("data.decimal", None) if options.command == "init" else None
    if decimal not in (None, ".", ","):
        raise InputError("--data.decimal is . or ,")
    if overrides:
        raise InputError(f"{options.command} has no option --{min(overrides)}.")
    if options.command == "init":
        delivery.init(options.table, options.out, options.overwrite, decimal)
    elif options.command == "recommend":
        delivery.recommend(
            options.folder, options.table, options.out, options.overwrite, options.seed
        )
    else:
        delivery.export(options.folder, options.out, options.overwrite)


def _dispatch(options: argparse.Namespace, overrides: dict[str, str]) -> None:
    if options.command in ("init", "recommend", "export"):
        _deliver(options, overrides)
        return
    from worldmodel.pipeline.config import load_config, parse_override

    if options.command == "study":
        from worldmodel.pipeline.studies.common import Options

        if overrides:
            raise InputError(f"study has no option --{min(overrides)}.")
        if any(n is not None and n < 1 for n in (options.seeds, options.workers)):
            raise InputError("--seeds and --workers must be 1 or more.")
        study = importlib.import_module(f"worldmodel.pipeline.studies.{options.name}")
        print(study.run(Options(options.out, options.seeds, options.workers, options.gymic)))
        return

    values = {key: parse_override(key, text) for key, text in overrides.items()}
    given = {"seed": vars(options).get("seed"), "process.episodes": vars(options).get("episodes")}
    source = options.folder / "config.yaml" if options.command == "annotate" else options.config
    config = load_config(source, values | {k: v for k, v in given.items() if v is not None})

    from worldmodel.pipeline import sources

    if options.command == "simulate":
        sources.write_simulated(config, options.out, options.annotations, options.overwrite)
    elif options.command == "annotate":
        from worldmodel.pipeline.annotate import write_requests

        write_requests(config, options.folder, options.count, options.out, options.overwrite)
    elif options.command == "check":
        from worldmodel.logs.summary import summarise

        logs = sources.read(config)
        sources.given_policy(config, logs)
        if config.model or config.controller or config.finetune:
            from worldmodel.pipeline.fitting import check_sections

            check_sections(config)
        print(summarise(logs))
    else:
        from worldmodel.pipeline.runner import run_stages

        only = STAGE_COMMANDS[options.command][0] if options.command != "run" else None
        if said := run_stages(config, options.out, only, options.overwrite):
            print(said)
