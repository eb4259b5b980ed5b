"""BLiMP's minimal pairs (Warstadt et al., 2020)."""

from pathlib import Path
from typing import Any

from compolens.core.checks import require_integer
from compolens.core.data.delimited import read_json_rows
from compolens.core.data.examples import SIDES
from compolens.core.results.saved import PathLike

_AFTER_PREFIX = ("one_prefix_prefix", "one_prefix_word_good", "one_prefix_word_bad")


def read_blimp(path: PathLike, *, batch_size: int = 32) -> list[dict[str, list[str]]]:
    """Read a BLiMP file, gzipped or not, or a folder of them, as batches.

    A batch has the lists `sentence_good`, `sentence_bad` and `UID`, the paradigm. Where its pairs
    differ after a shared prefix, it also has that prefix as `text`, and the two words as `correct`
    and `incorrect`, for `logit_diff`.

    Examples:
        >>> batches = cl.read_blimp("anaphor_number_agreement.jsonl")
    """
    require_integer("batch_size", batch_size, minimum=1)
    path = Path(path).expanduser()
    files = [path]
    if path.is_dir():
        files = sorted(
            f for f in path.iterdir() if f.name.lower().endswith((".jsonl", ".jsonl.gz"))
        )
    pairs = [_pair(file, line, fields) for file in files for line, fields in read_json_rows(file)]
    if not pairs:
        raise ValueError(f"{path} holds no minimal pair. BLiMP's files end in .jsonl.")
    parts = (pairs[start : start + batch_size] for start in range(0, len(pairs), batch_size))
    return [{key: [pair[key] for pair in part] for key in min(part, key=len)} for part in parts]


def _pair(file: Path, line: int, fields: dict[str, Any]) -> dict[str, str]:
    text = {key: value.strip() for key, value in fields.items() if isinstance(value, str)}
    if not all(map(text.get, SIDES)):
        raise ValueError(f"{file}, line {line}: it needs 'sentence_good' and 'sentence_bad'.")
    pair = {side: text[side] for side in SIDES}
    pair["UID"] = str(fields.get("uid", file.name.split(".")[0]))
    if all(map(text.get, _AFTER_PREFIX)):
        prefix, good, bad = (text[key] for key in _AFTER_PREFIX)
        pair |= {"text": prefix, "correct": f" {good}", "incorrect": f" {bad}"}
    return pair
