"""Each paper's claims, how they are measured, and what a model must reach to count.

A claim is committed here before its reported seeds run. README.md here lists later changes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import log10
from statistics import fmean

Run = dict[str, float]  # the figures of one seed; see figures.py


@dataclass(frozen=True)
class Claim:
    """A claim that a measure is above a bound, or below it.

    Attributes:
        bound: It reproduces if the 95% interval over models lies wholly past this.
        smallest: It does not if the interval falls wholly short of this: half the published
            effect, where there is one. If both apply, this one decides.
        control: The same measure where the claim's cause is absent, and `control_text` in words.
        changed: What was changed after results had been seen.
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
    control: Callable[[Run], float] | None = None
    control_text: str = ""
    changed: str = ""


LEPORI, KUMON, MU = "Lepori et al.", "Kumon and Yanaka", "Mu and Andreas"
SCHUG, WIEDEMER, WANG = "Schug et al.", "Wiedemer et al.", "Wang et al."

_MASKS = "mask settings, twice"
_SEEN = "on seen combinations"
JUDGED = "translation, iobj"  # the experiment for Kumon and Yanaka's claims


def _lag(run: Run) -> float:
    shares = [
        [run[f"{i}: {key}"] / run[f"4: {key}"] for i in range(4)] for key in ("test", "subnetwork")
    ]
    return fmean(shares[0]) - fmean(shares[1])


def _erasure_counts(run: Run) -> bool:
    spared = run["narrow: no PP"] >= 0.9 * run["no erasure: no PP"]
    return run["whole test"] >= 0.9 and run["subnetwork"] >= 0.5 and spared


def _masks_work(run: Run, arm: str) -> bool:
    return min(run[f"{arm} intact"], run[f"{arm} alone"]) >= 0.9


CLAIMS = [
    Claim(
        LEPORI,
        "In language, a subnetwork can do one subroutine and not the other.",
        "subroutines-language",
        "accuracy on its own subroutine less that on the other, with only the mask kept",
        lambda run: run["pretrained subnetwork"],
        smallest=0.25,
        published="0.50",
        competence="0.9 on both subroutines, for the intact model",
        competent=lambda run: run["pretrained intact"] >= 0.9,
        control=lambda run: run["untrained subnetwork"],
        control_text="an untrained model",
        changed=_MASKS,
    ),
    Claim(
        LEPORI,
        "Removing it hurts its own subroutine more than the other.",
        "subroutines-language",
        "that difference with the mask removed",
        lambda run: run["pretrained ablated"],
        above=False,
        # The margin of `specific`. The published size comes from a search for each model.
        smallest=-0.075,
        published="-0.47",
        competence="the same, and 0.9 for each mask alone",
        competent=lambda run: _masks_work(run, "pretrained"),
        control=lambda run: run["pretrained random ablation"],
        control_text="a random mask",
        changed=f"{_MASKS}. The registered run failed.",
    ),
    Claim(
        LEPORI,
        "Masks on an untrained model do not show that.",
        "subroutines-language",
        "the same for an untrained model, less that for the pretrained one",
        lambda run: run["untrained ablated"] - run["pretrained ablated"],
        smallest=0.235,
        competence="the same, for the pretrained model",
        competent=lambda run: _masks_work(run, "pretrained"),
        changed=_MASKS,
    ),
    Claim(
        LEPORI,
        "Pretraining makes a language model more modular.",
        "subroutines-language",
        "the same for a model trained from random weights, less that for the pretrained one",
        lambda run: run["random ablated"] - run["pretrained ablated"],
        smallest=0.105,
        published="0.21",
        competence="the same, for both models",
        competent=lambda run: _masks_work(run, "pretrained") and _masks_work(run, "random"),
        changed=_MASKS,
    ),
    Claim(
        LEPORI,
        "In vision, too, removing a subnetwork hurts its own subroutine more than the other.",
        "subroutines-vision",
        "the difference with the mask removed, as a mean over the subroutines of three rules",
        lambda run: run["ablated"],
        above=False,
        smallest=-0.07,
        published="-0.14",
        competence="three of its six subroutines count: 0.9 intact, and 0.85 for the mask alone",
        competent=lambda run: run["subroutines"] >= 3,
        control=lambda run: run["random ablation"],
        control_text="a random mask",
    ),
    Claim(
        KUMON,
        "The model depends on syntax.",
        "syntax",
        "the share of its generalization that a broad erasure takes",
        lambda run: 1 - run["whole broad erased"] / run["whole"],
        smallest=0.1,
        competence="0.9 on the test set, and 0.1 on the generalization set",
        competent=lambda run: run["whole test"] >= 0.9 and run["whole"] >= 0.1,
        control=lambda run: 1 - run["whole broad random"] / run["whole"],
        control_text="a random erasure",
        changed="the measure",
    ),
    Claim(
        KUMON,
        "A subnetwork generalizes much better than the whole model.",
        "syntax",
        "its generalization, less the better of the whole model's and a masked untrained model's",
        lambda run: run["subnetwork"] - max(run["whole"], run["untrained, masked"]),
        bound=0.1,
        smallest=0.1,
        competence="0.9 on the test set",
        competent=lambda run: run["whole test"] >= 0.9,
    ),
    Claim(
        KUMON,
        "It does so partly by a non-compositional route.",
        "syntax",
        "the share of its generalization that survives a narrow erasure",
        lambda run: run["subnetwork narrow erased"] / run["subnetwork"],
        bound=0.1,
        smallest=0.1,
        competence="the same, 0.5 for the subnetwork, and the erasure leaves 90% of the score on "
        "sentences with no PP",
        competent=_erasure_counts,
        changed="the bound",
    ),
    Claim(
        KUMON,
        "Its generalization comes more slowly than its test score.",
        "syntax",
        "the share of its last score at the four earlier checkpoints: test, less generalization",
        _lag,
        smallest=0.05,
        competence="0.9 on the test set, and 0.5 for the subnetwork",
        competent=lambda run: run["whole test"] >= 0.9 and run["subnetwork"] >= 0.5,
    ),
    Claim(
        KUMON,
        "The non-compositional route is there early.",
        "syntax",
        "what survives a narrow erasure after a quarter of the training, as a share of that at "
        "the end",
        lambda run: run["2: narrow"] / run["4: narrow"],
        bound=0.5,
        smallest=0.5,
        competence="as for the route itself, and 0.05 survives at the end",
        competent=lambda run: _erasure_counts(run) and run["4: narrow"] >= 0.05,
    ),
    Claim(
        MU,
        "In inference, longer formulas explain units better.",
        "neurons-nli",
        "mean fitted IoU at length 5, less that at length 1",
        lambda run: run["gain"],
        smallest=0.005,
        competence="an accuracy of 0.55 on SNLI's dev set; chance is 0.33",
        competent=lambda run: run["accuracy"] >= 0.55,
        control=lambda run: run["shuffled gain"],
        control_text="shuffled concepts",
    ),
    Claim(
        MU,
        "In inference, better explained units go with lower accuracy.",
        "neurons-nli",
        "Pearson's r over units, between fitted IoU and the accuracy where the unit fires",
        lambda run: run["correlation"],
        above=False,
        smallest=-0.3,
        published="-0.60",
        competence="the same",
        competent=lambda run: run["accuracy"] >= 0.55,
        control=lambda run: run["shuffled_correlation"],
        control_text="shuffled concepts",
        changed="how the embeddings start",
    ),
    Claim(
        MU,
        "In inference, pasting in a unit's concepts can change predictions.",
        "neurons-nli",
        "the share of pastes that reach their unit's class, less that of random pastes",
        lambda run: run["pastes"],
        smallest=0.02,
        competence="the same",
        competent=lambda run: run["accuracy"] >= 0.55,
    ),
    Claim(
        MU,
        "In vision, longer formulas explain units better.",
        "neurons-vision",
        "mean fitted IoU at length 10, less that at length 1",
        lambda run: run["gain"],
        smallest=0.02,
        published="0.04",
        competence="an accuracy of 0.5 for the trained head; chance is 0.17",
        competent=lambda run: run["accuracy"] >= 0.5,
        control=lambda run: run["shuffled gain"],
        control_text="shuffled concepts",
    ),
    Claim(
        MU,
        "In vision, better explained units go with higher accuracy.",
        "neurons-vision",
        "Pearson's r over units, between fitted IoU and the accuracy where the unit fires",
        lambda run: run["correlation"],
        smallest=0.155,
        published="0.31",
        competence="the same",
        competent=lambda run: run["accuracy"] >= 0.5,
        control=lambda run: run["shuffled_correlation"],
        control_text="shuffled concepts",
    ),
    Claim(
        MU,
        "In vision, pasting in a unit's concepts can change predictions.",
        "neurons-vision",
        "the share of pastes that reach their unit's class, less that of random pastes",
        lambda run: run["pastes"],
        smallest=0.01,
        published="0.02 to 0.05",
        competence="the same",
        competent=lambda run: run["accuracy"] >= 0.5,
    ),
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
        SCHUG,
        "On the hyperteacher, hypernetworks generalize where MAML and ANIL do not.",
        "hyperteacher",
        "a hypernetwork's accuracy on unseen combinations, less the better of MAML's and ANIL's",
        lambda run: run["hypernetwork"] - run["baseline"],
        smallest=0.078,
        published="0.16",
        competence="an accuracy of 0.6 on its training combinations; chance is 0.125",
        competent=lambda run: run["seen accuracy"] >= 0.6,
        control=lambda run: run["hypernetwork, seen"] - run["baseline, seen"],
        control_text=_SEEN,
    ),
    Claim(
        SCHUG,
        "They do so on preferences in a grid world.",
        "grid-preferences",
        "log10 of its loss on unseen combinations, less the same for the better baseline",
        lambda run: log10(run["hypernetwork"] / run["baseline"]),
        above=False,
        smallest=-0.1,
        competence="the optimal action in 80% of the steps, on its training combinations",
        competent=lambda run: run["seen optimal"] >= 0.8,
        control=lambda run: log10(run["hypernetwork, seen"] / run["baseline, seen"]),
        control_text=_SEEN,
    ),
    Claim(
        SCHUG,
        "They do so on goals in a maze.",
        "grid-goals",
        "its accuracy per step on unseen goals, less that of the better baseline",
        lambda run: run["hypernetwork"] - run["baseline"],
        smallest=0.02,
        competence="40% of the episodes wholly right, on its training goals",
        competent=lambda run: run["seen episodes"] >= 0.4,
        control=lambda run: run["hypernetwork, seen"] - run["baseline, seen"],
        control_text=_SEEN,
    ),
    Claim(
        SCHUG,
        "Attention across heads predicts the parts of an unseen task.",
        "in-context",
        "R² of the terms' negations, decoded from the query's attention to itself",
        lambda run: run["code"],
        smallest=0.1,
        competence="R² of 0.9 for its predictions, on its training combinations",
        competent=lambda run: run["seen"] >= 0.9,
        control=lambda run: run["untrained"],
        control_text="an untrained model",
        changed="the prompts and the code",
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
    Claim(
        WANG,
        "26 heads of GPT-2 are enough for indirect object identification.",
        "ioi",
        "the share of the logit difference that they keep, with all else mean-ablated",
        lambda run: run["as published"],
        bound=0.7,
        smallest=0.7,
        published="0.87",
        competence="an accuracy of 0.9",
        competent=lambda run: run["accuracy"] >= 0.9,
        changed="the ablation",
    ),
    Claim(
        WANG,
        "These are the heads that the model uses.",
        "ioi",
        "how many of them are among the top 26 of `rank_units`; chance gives 4.7",
        lambda run: run["published on top"],
        bound=13,
        smallest=13,
        competence="the same",
        competent=lambda run: run["accuracy"] >= 0.9,
    ),
]
