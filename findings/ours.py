"""What our own controls show, beside the papers' claims. These get an interval, and no verdict."""

from math import log10
from operator import itemgetter

_NEURONS = {
    "Accuracy": itemgetter("accuracy"),
    "Correlation with accuracy: of the IoU with shuffled concepts": itemgetter(
        "shuffled_correlation"
    ),
    "Of the firing rate": itemgetter("firing_rate_correlation"),
    "Of the real IoU, with the firing rate held fixed": itemgetter("correlation at a fixed rate"),
    "Gain from longer formulas: with shuffled concepts": itemgetter("shuffled gain"),
    "On held-out samples": itemgetter("held-out gain"),
}
OURS = {
    "subroutines-language": {
        "Difference with the mask removed": itemgetter("pretrained ablated"),
        "With a random mask removed": itemgetter("pretrained random ablation"),
        "With the mask removed from a model trained from random weights": itemgetter(
            "random ablated"
        ),
        "With the mask removed from an untrained model": itemgetter("untrained ablated"),
        "Accuracy of the weaker mask alone, on the untrained model": itemgetter("untrained alone"),
    },
    "subroutines-vision": {
        "Subroutines that count, of 6": itemgetter("subroutines"),
        "Difference with only the mask kept": itemgetter("subnetwork"),
        "With a random mask removed": itemgetter("random ablation"),
    },
    "syntax": {
        "The share of generalization that a broad erasure takes, less a random one's": lambda run: (
            (run["whole broad random"] - run["whole broad erased"]) / run["whole"]
        ),
        "Test score after a broad erasure": itemgetter("test broad erased"),
        "After a random one of the same rank": itemgetter("test broad random"),
        "Generalization: a random mask of the subnetwork's size": itemgetter("random mask"),
        "A masked untrained model": itemgetter("untrained, masked"),
        "Test score after a narrow erasure": itemgetter("test narrow erased"),
        "Test sentences with no PP: intact": itemgetter("no erasure: no PP"),
        "After a narrow erasure": itemgetter("narrow: no PP"),
        "Test sentences with a PP on the direct object: intact": itemgetter("no erasure: PP"),
        "The same after a narrow erasure": itemgetter("narrow: PP"),
        "The probe on words: intact": itemgetter("words"),
        "After the erasure that harms it most": itemgetter("words erased"),
    },
    "in-context": {
        "R² of the model's predictions, on unseen combinations": itemgetter("unseen"),
        "R² of the decoder: with shuffled codes": itemgetter("shuffled"),
        "Before the model is trained": itemgetter("untrained"),
        "What training adds to it": lambda run: run["code"] - run["untrained"],
    },
    "neurons-nli": _NEURONS,
    "neurons-vision": _NEURONS,
    "teacher-student": {
        "Alignment with continuous codes: connected support": itemgetter(
            "continuous connected alignment"
        ),
        "Disconnected support": itemgetter("continuous disconnected alignment"),
        **{
            f"The measure of the claim on {codes} codes, with our penalty": lambda run, c=codes: (
                log10(
                    run[f"{c} disconnected penalized loss"] / run[f"{c} connected penalized loss"]
                )
            )
            for codes in ("continuous", "discrete")
        },
    },
    "sprites": {
        "R² on its own support: compositional, orthogonal": itemgetter("orthogonal own"),
        "Monolithic, orthogonal": itemgetter("monolithic own"),
        "Compositional, on the narrow diagonal": itemgetter("diagonal 0.05 own"),
    },
    "ioi": {
        "Share kept if the other heads come from one counterfactual, by `Subnetwork.only`": (
            itemgetter("published faithfulness")
        ),
        "The same for 26 random heads of the same layers": itemgetter("random faithfulness"),
        "Negative name movers in the top 26, of 2": itemgetter("negative"),
    },
}
