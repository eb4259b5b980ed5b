"""The odd-one-out problems of Lepori et al., on the sentences of Marvin and Linzen (2018)."""

import random
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from compolens.core.data.delimited import read_rows
from compolens.core.runtime.seeds import derive
from compolens.tasks.sentences import SPLITS, Kind, SentenceTask, Split

_COLUMNS = ("template", "case", "sentence_good", "sentence_bad")
_TEMPLATES = {
    "agreement": r"simple_agrmt|subj_rel|(prep|obj_rel(_no_comp)?_across)_(in)?anim",
    "reflexive": r"simple_reflexives|reflexives_across",
}
_NUMBER = re.compile(r"\b(is|are|\w+sel(f|ves))\b|s\b")


@dataclass(frozen=True, kw_only=True)
class PublishedSentences(SentenceTask):
    """`file` has the columns template, case, sentence_good and sentence_bad."""

    file: Path

    def _sentence(self, rng: random.Random, kind: Kind, split: Split) -> str:
        first_plural, second_plural = (self.plural == right for right in kind)
        if not (pool := _pools(self.file, self.name)[split, first_plural, second_plural]):
            raise ValueError(
                f"{self.file} has too few sentences for {self.name}. It needs singular and plural "
                f"cases of the templates {_TEMPLATES[self.name]}."
            )
        return rng.choice(pool)


@lru_cache(2)
def _pools(file: Path, task: str) -> dict[tuple[Split, bool, bool], list[str]]:
    """The sentences of each split, by whether each of the two words is plural."""
    pools = defaultdict(list)
    for line, row in read_rows(file, _COLUMNS):
        if not re.fullmatch(_TEMPLATES[task], row["template"].lower()):
            continue
        if (number := row["case"][:4].lower()) not in ("sing", "plur") or not all(
            map(row.get, _COLUMNS)
        ):
            raise ValueError(
                f"{file}, line {line}: a row needs two sentences, and a case that starts with "
                "sing or plur."
            )
        # A sentence's forms in either number stay in one split.
        split = SPLITS[derive(0, _NUMBER.sub("", row["sentence_good"].lower())) % len(SPLITS)]
        plural = number == "plur"
        pools[split, plural, plural].append(row["sentence_good"])
        pools[split, plural, not plural].append(row["sentence_bad"])
    return pools
