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
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import xxhash
from jaxtyping import Bool, UInt8
from torch import Tensor

from compolens.core.runtime.cleanup import uninterrupted
from compolens.core.version import __version__

FORMAT_VERSION = 1
MANIFEST = "compolens.json"
_OUR_FILES = re.compile(r"tensors-[0-9a-f]{16}\.safetensors|\.compolens-[0-9a-f]{32}\.partial")
# What file managers and tools put into a folder that looks empty, and what safetensors left when
# compolens 0.1.0 was killed in a first save. They do not stop a save, and are kept.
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
    require_replaceable(folder)
    record = {"kind": kind, "format_version": FORMAT_VERSION, "versions": library_versions()}
    record |= json.loads(to_json(content))
    folder.mkdir(parents=True, exist_ok=True)
    with _partial_file(folder) as partial:
        on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        try:
            safetensors.torch.save_file(on_cpu, partial)
        except safetensors.SafetensorError as error:
            raise OSError(f"Could not write to {folder}: {error}") from error
        # safetensors makes its file private. The umask has set the mode of the folder around it.
        partial.chmod(partial.parent.stat().st_mode & 0o666)
        # Named by its hash, the new file cannot overwrite one that the old manifest needs.
        tensor_file = _tensor_file_name(partial)
        _commit(partial, folder / tensor_file)
    record["tensor_file"] = tensor_file
    with uninterrupted():
        write_text(folder / MANIFEST, to_json({**record, "checksum": _checksum(record)}))
        for file in folder.iterdir():
            if _OUR_FILES.fullmatch(file.name) and file.name != tensor_file:
                shutil.rmtree(file) if file.is_dir() else file.unlink()


def load(path: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read the record and tensors of a result, from a folder or a Hugging Face repo."""
    manifest = _locate(path, MANIFEST)
    try:
        record = json.loads(manifest.read_bytes())
        found_kind, found_version = record["kind"], int(record["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(manifest, "it is cut short, or is not a compolens record") from error
    if found_version > FORMAT_VERSION:
        raise ValueError(
            f"{manifest} has format version {found_version}, and this compolens reads up to "
            f"version {FORMAT_VERSION}. Upgrade compolens."
        )
    if found_kind != kind:
        raise ValueError(f"{manifest} holds a {found_kind}, not a {kind}. Check the path.")
    if record.pop("checksum", None) != _checksum(record):
        raise _damaged(manifest, "its content has changed since it was saved")
    if not _OUR_FILES.fullmatch(record["tensor_file"]):
        raise _damaged(manifest, "it names a file that compolens did not write")
    file = _locate(path, record["tensor_file"])
    if _tensor_file_name(file) != record["tensor_file"]:
        raise _damaged(file, "it is truncated or altered")
    content = {key: value for key, value in record.items() if key not in _HEADER}
    # Read, not mapped, so that the result outlives its folder.
    return content, safetensors.torch.load(file.read_bytes())


def exists(path: PathLike) -> bool:
    """Whether a result has been saved in this local folder."""
    return (Path(path).expanduser() / MANIFEST).is_file()


def require_replaceable(path: PathLike) -> None:
    """Refuse a path that holds anything but a saved result."""
    folder = Path(path).expanduser()
    if not folder.exists() or exists(folder):
        return
    names = [file.name for file in folder.glob("*")]
    leftovers = (_OUR_FILES.fullmatch(name) or _STRAY_FILES.fullmatch(name) for name in names)
    if not folder.is_dir() or not all(leftovers):
        raise FileExistsError(
            f"{folder} exists and is not a saved compolens result, so it is left as it is. "
            "Choose a new or empty folder."
        )


def require_writable(folder: Path) -> None:
    """Make the folder, and refuse it now if nothing could be saved there later."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _partial_file(folder):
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
    return f"tensors-{state.hexdigest()}.safetensors"


def _checksum(record: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(record, sort_keys=True).encode())


def _damaged(file: Path, cause: str) -> ValueError:
    return ValueError(f"{file} is damaged: {cause}. Copy the result again, or save it anew.")


def _locate(path: PathLike, name: str) -> Path:
    folder = Path(path).expanduser()
    if (folder / name).is_file():
        return folder / name
    if folder.exists() or not (isinstance(path, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", path)):
        raise FileNotFoundError(
            f"{folder / name} does not exist. Pass the whole folder that save() wrote."
        )
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(path, name))
    except OSError as error:
        raise FileNotFoundError(
            f"{path!r} is not a local folder, and {name} could not be fetched from a Hugging Face "
            f"repo of that name ({type(error).__name__}). Check the path or the repo id."
        ) from error
