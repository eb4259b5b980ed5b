"""What all studies do alike: choose a device, share out the work, and write the results."""

import json
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from compolens.core.checks import require_integer
from compolens.core.data.batches import digest
from compolens.core.results import saved
from compolens.core.results.result import Result
from compolens.core.runtime.processes import ProcessGroup, launched_processes
from compolens.report.page import Section, render

Rows = list[dict[str, Any]]
R = TypeVar("R", bound=Result)

_MARK = ".compolens-study"  # holds its name from the start, as results.json comes only at the end


class Output:
    """One run of a study. It checks the arguments first, so that a mistake shows at once.

    Attributes:
        folder: Where this process writes. `spread` copies its files to the main process.
        main: Whether this is the process that writes the results and the report.
    """

    def __init__(
        self, study: str, out: Path, preset: Any, seed: int = 0, device: str | None = None
    ) -> None:
        require_integer("--seed", seed, minimum=0)
        self.preset, self.seed = preset, seed
        self.device, self.folder = _usable_device(device), out.expanduser()
        accelerator = _accelerator(self.device)
        if accelerator and self.device.type != "cpu":
            self.device = accelerator.device
        self._processes = ProcessGroup(accelerator)
        self.main, self._scratch = self._processes.is_main, None
        # Other processes write to a temporary folder, unless their checkpoints must be kept.
        if not self.main and not getattr(preset, "resumes", False):
            self._scratch = tempfile.TemporaryDirectory()
            self.folder = Path(self._scratch.name)
        with self._processes.fail_together():
            if self.folder.exists() and not self.folder.is_dir():
                raise NotADirectoryError(f"--out must be a folder, but {self.folder} is a file.")
            self.folder.mkdir(exist_ok=True, parents=True)
            if self.main:
                _claim(self.folder, study)
        self._started = time.monotonic()
        self._settings: dict[str, Any] = {"study": study, "seed": seed, "device": str(self.device)}
        self._settings |= {"preset": asdict(preset)}

    def seeds(self, count: int) -> range:
        """This many seeds, starting with the run's own."""
        return range(self.seed, self.seed + count)

    def checkpoint(self, *names: str) -> Path | None:
        """A folder under `checkpoints/`, or `None` if the preset does not resume."""
        return self.folder.joinpath("checkpoints", *names) if self.preset.resumes else None

    def spread(self, compute: Callable[[Any], Any], parts: Iterable[Any]) -> list[Any]:
        """`compute(part)` for all parts, shared among the processes. Results must fit in JSON."""
        with self._processes.fail_together():
            own = [compute(part) for part in self._processes.share(list(parts))]
        files = [file for file in self.folder.rglob("*") if file.is_file()] if self._scratch else []
        contents = {f.relative_to(self.folder).as_posix(): np.fromfile(f, np.uint8) for f in files}
        for theirs in self._processes.gather(contents):
            for name, content in theirs.items() if self.main else ():
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                content.tofile(self.folder / name)
        return self._processes.interleave(own)

    def remembered(self, key: object, compute: Callable[[Path | None], Any]) -> Any:
        """`compute(checkpoint)`. If the preset resumes, the result is saved for the next run."""
        if not (folder := self._folder_for(key)):
            return compute(None)
        if not saved.exists(folder / "outcome"):
            record = {"of": repr(key), "outcome": compute(folder / "training")}
            saved.save(folder / "outcome", "StudyPart", record, {})
        return saved.load(folder / "outcome", "StudyPart")[0]["outcome"]

    def remembered_result(
        self, key: object, kind: type[R], compute: Callable[[Path | None], R]
    ) -> R:
        """`remembered`, for a `Result`."""
        if not (folder := self._folder_for(key)):
            return compute(None)
        if not saved.exists(folder / "result"):
            compute(folder / "training").save(folder / "result")
        return kind.load(folder / "result")

    def _folder_for(self, key: object) -> Path | None:
        return self.checkpoint(digest([repr(key), self._settings["preset"], self.seed]))

    def write_results(self, results: dict[str, Any]) -> None:
        """Write the numbers, with the settings and the libraries that produced them."""
        record = {"format_version": saved.FORMAT_VERSION, "versions": saved.library_versions()}
        record |= self._settings | {"seconds": round(time.monotonic() - self._started)}
        if self.main:
            saved.write_text(self.folder / "results.json", saved.to_json(record | results))

    def write_report(self, title: str, lead: str, sections: Sequence[Section]) -> None:
        """Write the page, and say where it is."""
        if self.main:
            saved.write_text(self.folder / "report.html", render(title, lead, sections))
            print(f"\nWrote {self.folder / 'results.json'} and {self.folder / 'report.html'}")


def _claim(folder: Path, study: str) -> None:
    """Mark the folder as this study's, unless it holds files that the study must not replace."""
    mark, results, report = (folder / name for name in (_MARK, "results.json", "report.html"))
    with saved.locked(folder):
        owner = mark.read_text("utf-8") if mark.is_file() else None
        if owner is None and results.is_file():
            with suppress(ValueError, KeyError, TypeError):
                owner = json.loads(results.read_bytes())["study"]
        if owner != study and (owner or results.exists() or report.exists()):
            held = "a results.json or report.html of another origin"
            held = f"the study {owner!r}" if owner else held
            raise FileExistsError(
                f"{folder} holds {held}, which is left as it is. Choose another --out."
            )
        mark.write_text(study, "utf-8")


def _accelerator(device: torch.device) -> Any:
    """For `torchrun` or `accelerate launch`. The timeout is long, as one part can take days."""
    if launched_processes() == 1:
        return None
    from accelerate import Accelerator, InitProcessGroupKwargs

    on_cpu = device.type == "cpu"
    group = InitProcessGroupKwargs("gloo" if on_cpu else "nccl", timeout=timedelta(days=30))
    return Accelerator(cpu=on_cpu, kwargs_handlers=[group])


def _usable_device(name: str | None) -> torch.device:
    """The named device if it works; by default a GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros((), device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"Device {name!r} is not usable. Try --device cpu. ({cause})") from error
    return device
