"""The `compolens` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import matplotlib

import compolens
from compolens.studies import language

STUDIES = {"subroutines-language": language}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    options = _parser().parse_args(argv)
    study = STUDIES[options.name]
    matplotlib.use("agg")  # figures go to the report, never to a window
    try:
        study.run(
            options.out,
            study.PRESETS[options.preset],
            seed=options.seed,
            device=options.device,
            model=options.model or study.MODEL,
        )
    except (OSError, ValueError, FloatingPointError) as error:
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
    demo.set_defaults(name="subroutines-language", preset="demo")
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
    for command in (demo, study):
        command.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
        command.add_argument("--device", metavar="D", help="default: cuda if there is one, or cpu")
        command.add_argument(
            "--model", metavar="NAME", help="another BERT-like model: a Hugging Face id or a folder"
        )
    return parser
