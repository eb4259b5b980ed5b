"""The demo's findings in words. Only its first step gives a verdict."""

from compolens.composition.result import CompositionTest
from compolens.composition.verdict import ADDITIVE, COMBINED, JOINT
from compolens.stats.verdicts import INCONCLUSIVE
from compolens.subnetworks.structural.result import StructuralTest
from compolens.syntax.causal.result import CausalTest

STEPS = (
    "Can tense and number be taken from different prompts, and put together?",
    "Which heads and neurons carry each part?",
    "Which weights carry each part?",
    "What do the top neurons respond to?",
    "What happens if number is erased?",
)
_OTHER = {"tense": "number", "number": "tense"}
_NOTICEABLE = 0.1  # a fall in accuracy, or a share of the way to the twin's logits


def question(model: str) -> str:
    """What the demo asks."""
    return f"Does {model} choose among is, are, was and were by composing tense and number?"


def answer(composition: CompositionTest) -> str:
    """To the question."""
    scores = composition.to_frame().set_index("site")["recombined"]
    shown = "The tense of one prompt and the number of another give the right verb"
    earlier = f", and in up to {scores.iloc[:-1].max():.0%} before it" * (len(scores) > 1)
    last = f"in {scores.iloc[-1]:.0%} of the cases after the last block{earlier}"
    return {
        ADDITIVE: f"Yes. {shown}, {last}.",
        COMBINED: f"Yes. {shown} after {_site(composition)}. Later, the model merges the two.",
        JOINT: "No. At the last token, no block holds them as parts that can be recombined.",
        INCONCLUSIVE: "This run cannot tell. Step 1 says why.",
    }[composition.verdict]


def of_units(test: StructuralTest, composition: CompositionTest) -> str:
    """What patching each set of units does, and why they need not be wholly separate."""
    count, scores = len(test.subnetworks["tense"][0].units()), test.to_frame()
    lines = [
        f"Giving {count:,} heads and neurons the values of a prompt with the other {name} "
        f"{_damage(test, name)}"
        for name in _OTHER
    ]
    ablated = scores[scores["condition"] == "ablated"]
    spill = 1 - ablated[ablated["subroutine"] != ablated["tested_on"]]["gap"].min()
    if test.verdict == INCONCLUSIVE:
        lines.append(_in_doubt(test))
    elif spill > _NOTICEABLE and composition.verdict in (ADDITIVE, COMBINED):
        lines.append(
            f"The sets are not wholly separate: one moves the other part's logits {spill:.0%} of "
            "the way. That fits step 1, where a part is a direction. A unit can write along both."
        )
    return "\n".join(lines)


def of_weights(test: StructuralTest, first: int) -> str:
    """The same for the masks, and why zeroing weights can do more harm than patching."""
    density, damage = test.subnetworks["tense"][0].density, test.damage
    lines = [f"Each mask has {density:.0%} of the weights from block {first} on."]
    lines += [f"Zeroing those for {name} {_damage(test, name)}" for name in _OTHER]
    if test.verdict == INCONCLUSIVE:
        lines.append(_in_doubt(test))
    elif damage[damage["removed"] != damage["tested_on"]]["damage"].max() > _NOTICEABLE:
        lines.append(
            "So the other part suffers too. That need not contradict step 2: a patch gives values "
            "that really occur, while zeroing a few weights can throw the others off balance, and "
            "do even more harm than zeroing all."
        )
    return "\n".join(lines)


def of_erasure(test: CausalTest, block: int) -> str:
    """What erasing number does to each part."""
    score = test.to_frame().set_index(["condition", "split"])["score"]
    moves = [f"{n} from {score['intact', n]:.2f} to {score['erased', n]:.2f}" for n in _OTHER]
    words = (
        f"Erasing the direction of number after block {block} takes {moves[1]}, and "
        f"{moves[0]}. On number, erasing a random direction leaves "
        f"{score['random', 'number']:.2f}, and putting in a random prompt's number "
        f"{score['swapped', 'number']:.2f}."
    )
    own = test.findings.set_index("split").loc["number"]
    doubt = f"\nWhether the model reads number itself there stays open: {own['reason']}."
    return words + doubt * (own["verdict"] == INCONCLUSIVE)


def _damage(test: StructuralTest, name: str) -> str:
    rows = test.damage.set_index(["removed", "tested_on"])
    own, other = rows.loc[name, name], rows.loc[name, _OTHER[name]]
    return (
        f"takes {name} from {own['intact']:.2f} to {own['ablated']:.2f} (as many random ones: "
        f"{own['random']:.2f}), and leaves {_OTHER[name]} at {other['ablated']:.2f}."
    )


def _in_doubt(test: StructuralTest) -> str:
    reasons = (r for verdict, r in test._record["findings"].values() if verdict == INCONCLUSIVE)
    return f"This step settles nothing. {next(reasons)}"


def _site(composition: CompositionTest) -> str:
    return composition._record["labels"][composition.settings["sites"].index(composition.site)]
