"""The saved format: a folder with one JSON file and one safetensors file."""

import hashlib
import json
import math
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import xxhash
from jaxtyping import Bool, UInt8
from torch import Tensor

from compolens.core.results.migrations import migrate
from compolens.core.runtime.cleanup import uninterrupted
from compolens.core.version import __version__

FORMAT_VERSION = 2
MANIFEST = "compolens.json"
_LOCK, _TENSOR_FILE = ".compolens.lock", "tensors-{}.safetensors"
_ON_THE_HUB = re.compile(
    r"hf://(?:(?P<repo_type>dataset)s/)?(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>[^/]+))?(?:/(?P<subfolder>.*?))?/?"
)
_OUR_FILES = re.compile(r"tensors-[0-9a-f]{16}\.safetensors|\.compolens-[0-9a-f]{32}\.partial")
# What file managers and tools put into a folder that looks empty, and what safetensors leaves when
# it is killed. They do not stop a save, and are kept.
_STRAY_FILES = re.compile(
    r"(?i)\.DS_Store|\._.*|\.localized|Thumbs\.db|desktop\.ini|\.directory|\.(git)?keep"
    r"|\.ipynb_checkpoints|\.tmp[0-9a-z]{6}"
)
_HEADER = ("kind", "format_version", "versions", "tensor_file")
_LIBRARIES = ("torch", "transformers", "transformer_lens", "nnsight", "timm")

PathLike = str | os.PathLike[str]


def save(path: PathLike, kind: str, content: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write a result. At every moment the folder holds either the old result or the new one."""
    folder = Path(path).expanduser()
    require_replaceable(path, kind)
    record = {"kind": kind, "format_version": FORMAT_VERSION, "versions": library_versions()}
    record |= json.loads(to_json(content))
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with locked(folder), _partial_file(folder) as partial:
        require_replaceable(folder, kind)  # another process may have saved meanwhile
        try:
            safetensors.torch.save_file(on_cpu, partial)
        except safetensors.SafetensorError as error:
            raise OSError(f"Could not write to {folder}: {error}") from error
        # safetensors makes its file private. The umask has set the mode of the folder around it.
        partial.chmod(partial.parent.stat().st_mode & 0o666)
        # Named by its hash, the new file cannot overwrite one that the old manifest needs.
        record["tensor_file"] = tensor_file = _tensor_file_name(partial)
        _commit(partial, folder / tensor_file)
        with uninterrupted():
            write_text(folder / MANIFEST, to_json({**record, "checksum": _checksum(record)}))
            for file in folder.iterdir():
                if _OUR_FILES.fullmatch(file.name) and file.name != tensor_file:
                    shutil.rmtree(file) if file.is_dir() else file.unlink()


def load(path: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read the record and tensors of a result, from a folder or an `hf://` path."""
    record = _record(path, kind)
    while True:
        try:
            content = (file := _locate(path, record["tensor_file"])).read_bytes()
            break
        except FileNotFoundError:  # a save may have just replaced it; readers take no lock
            if (newer := _record(path, kind)) == record:
                raise
            record = newer
    if _TENSOR_FILE.format(xxhash.xxh3_64_hexdigest(content)) != record["tensor_file"]:
        raise _damaged(file, "it is truncated or altered")
    # Read, not mapped, so that the result outlives its folder.
    own = {key: value for key, value in record.items() if key not in _HEADER}
    return migrate(kind, record["format_version"], own, safetensors.torch.load(content))


def kind_of(path: PathLike) -> str:
    """Which kind of result is saved there."""
    return _header(_locate(path, MANIFEST))["kind"]


def exists(path: PathLike) -> bool:
    """Whether a result has been saved in this local folder."""
    return (Path(path).expanduser() / MANIFEST).is_file()


def require_replaceable(path: PathLike, kind: str) -> None:
    """Refuse a path that holds anything but a result of this kind."""
    if os.fspath(path).startswith("hf:/"):
        raise ValueError(f"Cannot save to {path}. Save to a local folder, and upload that.")
    folder = Path(path).expanduser()
    names = [file.name for file in folder.glob("*")]
    if MANIFEST in names:
        try:
            found = _header(folder / MANIFEST)
        except _DamagedError:
            return
        if found["kind"] != kind:
            raise FileExistsError(
                f"{folder} holds a {found['kind']}, which a {kind} does not replace. Choose "
                "another folder, or delete that one."
            )
    elif folder.is_file() or not all(map(_is_leftover, names)):
        raise FileExistsError(
            f"{folder} exists and is not a saved compolens result, so it is left as it is. "
            "Choose a new or empty folder."
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other processes and threads from saving there meanwhile."""
    from filelock import FileLock

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):
        try:
            yield
        finally:
            with suppress(OSError):  # filelock lets those who wait start over with a new file
                (folder / _LOCK).unlink()


def require_writable(folder: Path) -> None:
    """Make the folder, and refuse it now if nothing could be saved there later."""
    try:
        with locked(folder), _partial_file(folder):
            pass
    except OSError as error:
        raise type(error)(
            f"Cannot write to {folder} ({error.strerror}). Choose a folder that you can write to."
        ) from error


def write_text(file: Path, text: str) -> None:
    """Replace a text file in one step."""
    with _partial_file(file.parent) as partial:
        partial.write_text(text, encoding="utf-8")
        _commit(partial, file)


def to_json(value: Any) -> str:
    """Strict JSON, with `null` for a number that is not finite."""
    loose = json.dumps(value, default=lambda item: item.tolist())
    return json.dumps(json.loads(loose, parse_constant=lambda _: None), indent=1)


def library_versions() -> dict[str, str]:
    """The versions of compolens and of the hosts in use."""
    in_use = [name for name in _LIBRARIES if name in sys.modules]
    return {"compolens": __version__} | {name: version(name) for name in in_use}


def pack(mask: Bool[Tensor, "*shape"]) -> UInt8[Tensor, " bytes"]:
    """Eight entries to a byte, in row-major order, the first in the highest bit."""
    return torch.from_numpy(np.packbits(mask.cpu().numpy()))


def unpack(bits: UInt8[Tensor, " bytes"], shape: Sequence[int]) -> Bool[Tensor, "*shape"]:
    """The inverse of `pack`."""
    entries = np.unpackbits(bits.numpy(), count=math.prod(shape))
    return torch.from_numpy(entries.view(np.bool_)).reshape(tuple(shape))


@contextmanager
def _partial_file(folder: Path) -> Iterator[Path]:
    """A path in a scratch folder of its own, which also takes any temporary file of its writer."""
    scratch = folder / f".compolens-{uuid.uuid4().hex}.partial"
    scratch.mkdir()
    try:
        yield scratch / "file"
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _commit(partial: Path, final: Path) -> None:
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.replace(final)


def _tensor_file_name(file: Path) -> str:
    with file.open("rb") as stream:
        state = hashlib.file_digest(stream, xxhash.xxh3_64)
    return _TENSOR_FILE.format(state.hexdigest())


def _checksum(record: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(record, sort_keys=True).encode())


def _is_leftover(name: str) -> bool:
    return bool(_OUR_FILES.fullmatch(name) or _STRAY_FILES.fullmatch(name) or name == _LOCK)


def _header(manifest: Path) -> dict[str, Any]:
    """The record, as far as this version can tell what it is."""
    try:
        record = json.loads(manifest.read_bytes())
        record["kind"], found_version = str(record["kind"]), int(record["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(manifest, "it is cut short, or is not a compolens record") from error
    if found_version > FORMAT_VERSION:
        raise ValueError(
            f"{manifest} has format version {found_version}, and this compolens reads up to "
            f"version {FORMAT_VERSION}. Upgrade compolens."
        )
    return record


def _record(path: PathLike, kind: str) -> dict[str, Any]:
    record = _header(manifest := _locate(path, MANIFEST))
    if record["kind"] != kind:
        raise ValueError(f"{manifest} holds a {record['kind']}, not a {kind}. Use compolens.load.")
    if record.pop("checksum", None) != _checksum(record):
        raise _damaged(manifest, "its content has changed since it was saved")
    if not _OUR_FILES.fullmatch(record["tensor_file"]):
        raise _damaged(manifest, "it names a file that compolens did not write")
    return record


class _DamagedError(ValueError):
    pass


def _damaged(file: Path, cause: str) -> ValueError:
    return _DamagedError(f"{file} is damaged: {cause}. Copy the result again, or save it anew.")


def _locate(path: PathLike, name: str) -> Path:
    if isinstance(path, str) and path.startswith("hf://"):
        return _downloaded(path, name)
    if not (file := Path(path).expanduser() / name).is_file():
        raise FileNotFoundError(
            f"{file} does not exist. Pass the whole folder that save() wrote or, for a result on "
            "the Hugging Face Hub, the string 'hf://owner/repo'."
        )
    return file


def _downloaded(path: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    if not (parts := _ON_THE_HUB.fullmatch(path)):
        raise ValueError(f"{path!r} is not of the form 'hf://owner/repo@revision/folder'.")
    options: Any = {key: part for key, part in parts.groupdict().items() if part and key != "repo"}
    try:
        return Path(hf_hub_download(parts["repo"], name, **options))
    except OSError as error:
        raise FileNotFoundError(
            f"Could not fetch {name} from {path} ({type(error).__name__}). Check the path, the "
            "network, and that you are logged in if the repo is private."
        ) from error
