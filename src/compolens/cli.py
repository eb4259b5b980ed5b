"""The `compolens` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

import matplotlib

import compolens

STUDIES = {
    "subroutines-language": "language",
    "neurons-vision": "neurons_vision",
    "neurons-nli": "neurons_nli",
}
_WITH_DATA = ("neurons-vision", "neurons-nli")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    parser = _parser()
    options = parser.parse_args(argv)
    if options.data and options.name not in _WITH_DATA:
        parser.error(f"{options.name} generates its own data, and takes no --data")
    matplotlib.use("agg")  # figures go to the report, never to a window
    try:
        study = importlib.import_module(f"compolens.studies.{STUDIES[options.name]}")
        study.run(
            options.out,
            study.PRESETS[options.preset],
            seed=options.seed,
            device=options.device,
            model=options.model or study.MODEL,
            **({"data": options.data} if options.data else {}),
        )
    except (OSError, ValueError, FloatingPointError, ModuleNotFoundError) as error:
        print(f"compolens: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("compolens: interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="compolens", description=compolens.__doc__)
    parser.add_argument("--version", action="version", version=compolens.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="look for subroutines in a pretrained language model")
    demo.set_defaults(name="subroutines-language", preset="demo", data=None)
    demo.add_argument(
        "--out", type=Path, default="compolens-demo", metavar="DIR", help="default: %(default)s"
    )

    study = commands.add_parser("study", help=f"run a paper's study: {', '.join(STUDIES)}")
    study.add_argument("name", choices=STUDIES)
    study.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="for results.json and report.html"
    )
    study.add_argument(
        "--preset",
        choices=("quick", "paper"),
        default="quick",
        help="quick (default): about five minutes on two cores; "
        "paper: the published sizes, for a GPU; the same command resumes it",
    )
    study.add_argument(
        "--data",
        type=Path,
        metavar="PATH",
        help="neurons-vision: a COCO or Broden folder; neurons-nli: an SNLI-format file or "
        "folder. Without it, the data is generated",
    )
    for command in (demo, study):
        command.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
        command.add_argument("--device", metavar="D", help="default: cuda if there is one, or cpu")
        command.add_argument(
            "--model",
            metavar="NAME",
            help="a Hugging Face id or a folder: a ResNet, or for text a BERT-like model",
        )
    return parser
