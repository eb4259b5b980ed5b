"""Files that a release wrote. They are never rewritten: a new format gets a new folder."""

from pathlib import Path

import compolens as cl

from toys import TwoQuestions

VERSION_1 = Path(__file__).parent / "version-1"


def test_a_subnetwork_of_version_1_opens_whole():
    subnet = cl.Subnetwork.load(VERSION_1 / "subnetwork")
    assert subnet.masks["hidden.weight"].tolist() == [[True, True], [False, False]] * 2
    assert list(subnet.units()["neuron"]) == [0, 2]
    assert (len(subnet.history), subnet.settings["learning_rate"]) == (20, 0.3)
    pruned = subnet.pruned_copy(TwoQuestions("separate", 1))
    assert pruned.hidden.weight.tolist() == [[1, 0], [0, 0], [-1, 0], [0, 0]]


def test_a_structural_test_of_version_1_opens_whole():
    result = cl.StructuralTest.load(VERSION_1 / "structural-test")
    assert result.verdicts == {"first": "modular", "second": "modular"}
    assert result.subnetworks["first"] == [cl.Subnetwork.load(VERSION_1 / "subnetwork")]
    scores = result.to_frame().query("subroutine == 'first' and condition == 'ablated'")
    assert list(scores["score"].round(2)) == [0.53, 1.0]
