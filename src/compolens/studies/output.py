"""What all studies do alike: choose a device, and write `results.json` and `report.html`."""

from pathlib import Path
from typing import Any

import torch

from compolens.core import saved


def usable_device(name: str | None) -> torch.device:
    """The named device if it works; by default a GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros((), device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"Device {name!r} is not usable. Try --device cpu. ({cause})") from error
    return device


def prepare(out: Path) -> Path:
    """Make the output folder now, so that a bad path does not cost a whole run."""
    out = out.expanduser()
    if out.exists() and not out.is_dir():
        raise NotADirectoryError(f"--out must be a folder, but {out} is a file.")
    out.mkdir(parents=True, exist_ok=True)
    return out


def write_results(out: Path, results: dict[str, Any]) -> None:
    """Write the numbers, with the versions of the libraries that produced them."""
    record = {"format_version": saved.FORMAT_VERSION, "versions": saved.library_versions()}
    saved.write_text(out / "results.json", saved.to_json(record | results))


def write_report(out: Path, page: str) -> None:
    """Write the page, and say where it is."""
    saved.write_text(out / "report.html", page)
    print(f"\nWrote {out / 'results.json'} and {out / 'report.html'}")
