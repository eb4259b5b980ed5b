"""Each paper's claims, how they are measured, and what a model must reach to count.

A claim is committed here before its reported seeds run, and is not changed after.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import log10

Run = dict[str, float]  # the figures of one seed; see figures.py


@dataclass(frozen=True)
class Claim:
    """A claim that a measure is above a bound, or below it.

    Attributes:
        bound: It reproduces if the 95% interval over models lies wholly past this.
        smallest: It does not if the interval falls wholly short of this: half the published
            effect, where there is one.
        needs: What a trial would take, for a claim that has had none.
    """

    paper: str
    text: str
    study: str = ""
    measure: str = ""
    value: Callable[[Run], float] | None = None
    above: bool = True
    bound: float = 0.0
    smallest: float = 0.0
    published: str = ""
    competence: str = ""
    competent: Callable[[Run], bool] = lambda run: True
    needs: str = ""


LEPORI, KUMON, MU = "Lepori et al.", "Kumon and Yanaka", "Mu and Andreas"
SCHUG, WIEDEMER, WANG = "Schug et al.", "Wiedemer et al.", "Wang et al."

CLAIMS = [
    Claim(
        SCHUG,
        "With connected support, a student that fits its tasks generalizes to all combinations.",
        "teacher-student",
        "log10 of the loss on unseen combinations, with continuous codes and no penalty",
        lambda run: log10(run["continuous connected loss"]),
        above=False,
        bound=-5,
        smallest=-5,
        competence="a relative error under 1e-4 on its own tasks",
        competent=lambda run: run["continuous connected fit"] < 1e-4,
    ),
    *(
        Claim(
            SCHUG,
            f"With {codes} codes, disconnected support harms that.",
            "teacher-student",
            "log10 of that loss with disconnected support, less the same with connected support",
            lambda run, c=codes: log10(run[f"{c} disconnected loss"] / run[f"{c} connected loss"]),
            smallest=1,
            competence="the same, for both students",
            competent=lambda run, c=codes: (
                max(run[f"{c} connected fit"], run[f"{c} disconnected fit"]) < 1e-4
            ),
        )
        for codes in ("continuous", "discrete")
    ),
    Claim(
        WIEDEMER,
        "A compositional model generalizes from a thin support.",
        "sprites",
        "R² on all latents, as a share of R² on the orthogonal support that it trained on",
        lambda run: run["orthogonal all"] / run["orthogonal own"],
        bound=0.9,
        smallest=0.9,
        published="0.99",
        competence="R² of 0.85 on its own support",
        competent=lambda run: run["orthogonal own"] >= 0.85,
    ),
    Claim(
        WIEDEMER,
        "A monolithic model does not.",
        "sprites",
        "the same share",
        lambda run: run["monolithic all"] / run["monolithic own"],
        above=False,
        bound=0.9,
        smallest=0.9,
        published="-0.53",
        competence="the same",
        competent=lambda run: run["monolithic own"] >= 0.85,
    ),
    Claim(
        WIEDEMER,
        "A gap in the support harms generalization.",
        "sprites",
        "R² on all latents without the gap, less that with it",
        lambda run: run["orthogonal all"] - run["gap all"],
        smallest=0.028,
        published="0.056",
        competence="the same, for both models",
        competent=lambda run: min(run["orthogonal own"], run["gap own"]) >= 0.85,
    ),
    Claim(
        WIEDEMER,
        "So does too narrow a diagonal.",
        "sprites",
        "R² on all latents at the width 0.2, less that at 0.05",
        lambda run: run["diagonal 0.2 all"] - run["diagonal 0.05 all"],
        smallest=0.18,
        published="0.37",
        competence="the same, at the width 0.2; the published narrow models fit poorly too",
        competent=lambda run: run["diagonal 0.2 own"] >= 0.85,
    ),
]
