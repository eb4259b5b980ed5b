"""Opening a saved result of any kind."""

import importlib
from collections.abc import Mapping
from typing import Any

from compolens.core.results import saved
from compolens.core.results.result import Result


def load(path: saved.PathLike, *, dictionaries: Mapping[str, Any] | None = None) -> Any:
    """Read any result that `save` wrote. No model is needed.

    Args:
        path: A folder, or a string `"hf://owner/repo"` for the Hugging Face Hub. That may go on
            with `@revision` and with `/folder`.
        dictionaries: For a result made of features, the `{site: sae}` that it was found with. It
            can be read without them, but not applied to a model.

    Examples:
        >>> subnet.save("results/tense")
        >>> subnet = cl.load("results/tense")
    """
    package, kind = importlib.import_module("compolens"), saved.kind_of(path)
    found = getattr(package, kind) if kind in package.__all__ else None
    if not (isinstance(found, type) and issubclass(found, Result)):
        raise ValueError(
            f"{path} holds a {kind}, which is no result that this compolens knows. If it is a "
            "checkpoint, pass it as checkpoint= to the call that wrote it."
        )
    result = found.load(path)
    if dictionaries is not None:
        from compolens.subnetworks.selection.features import give_back

        give_back(result, dictionaries)
    return result
