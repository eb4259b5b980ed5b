"""What all studies do alike: choose a device, and write `results.json` and `report.html`."""

import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from compolens.core import saved
from compolens.core.batches import digest
from compolens.core.checks import require_integer


class Output:
    """One run of a study. Its arguments are checked now, so that a mistake costs no whole run."""

    def __init__(self, study: str, out: Path, preset: Any, seed: int, device: str | None) -> None:
        require_integer("--seed", seed, minimum=0)
        self.device, self.folder = _usable_device(device), out.expanduser()
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"--out must be a folder, but {self.folder} is a file.")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._started = time.monotonic()
        self._settings: dict[str, Any] = {"study": study, "seed": seed, "device": str(self.device)}
        self._settings |= {"preset": asdict(preset)}

    def remembered(self, key: object, compute: Callable[[Path | None], Any]) -> Any:
        """`compute(checkpoint)`. A preset that resumes keeps the outcome for the same command."""
        if not self._settings["preset"]["resumes"]:
            return compute(None)
        name = digest([repr(key), self._settings["preset"], self._settings["seed"]])
        folder = self.folder / "checkpoints" / name
        if not saved.exists(folder / "outcome"):
            record = {"of": repr(key), "outcome": compute(folder / "training")}
            saved.save(folder / "outcome", "StudyPart", record, {})
        return saved.load(folder / "outcome", "StudyPart")[0]["outcome"]

    def write_results(self, results: dict[str, Any]) -> None:
        """Write the numbers, with the settings and the libraries that produced them."""
        record = {"format_version": saved.FORMAT_VERSION, "versions": saved.library_versions()}
        record |= self._settings | {"seconds": round(time.monotonic() - self._started)}
        saved.write_text(self.folder / "results.json", saved.to_json(record | results))

    def write_report(self, page: str) -> None:
        """Write the page, and say where it is."""
        saved.write_text(self.folder / "report.html", page)
        print(f"\nWrote {self.folder / 'results.json'} and {self.folder / 'report.html'}")


def _usable_device(name: str | None) -> torch.device:
    """The named device if it works; by default a GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros((), device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"Device {name!r} is not usable. Try --device cpu. ({cause})") from error
    return device
