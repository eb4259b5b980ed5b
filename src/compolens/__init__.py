"""Does a neural network solve its task by composing parts?"""

import importlib
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from compolens import accuracy
from compolens.hosts.activations import edited, read_activations, sites
from compolens.hosts.weights import unmasked, weights
from compolens.subnetworks import losses
from compolens.subnetworks.find import find_subnetwork
from compolens.subnetworks.structural import Subroutine, structural_test
from compolens.subnetworks.structural_result import StructuralTest
from compolens.subnetworks.subnetwork import Subnetwork, overlap
from compolens.syntax import features
from compolens.syntax.causal import causal_test, checkpoint_sweep, layer_sweep
from compolens.syntax.causal_result import CausalTest
from compolens.syntax.fit import fit_scrubber
from compolens.syntax.intervention import Intervention
from compolens.syntax.labelling import label_tokens
from compolens.syntax.scores import read_blimp
from compolens.syntax.scrubber import Scrubber
from compolens.text.treebanks import read_conllu, read_trees

if TYPE_CHECKING:
    from compolens.neurons.adversarial import PasteTest, paste_test
    from compolens.neurons.concepts import Concepts
    from compolens.neurons.explain import explain, explain_neurons
    from compolens.neurons.explanations import Explanations
    from compolens.neurons.formula import Formula
    from compolens.report.neurons import neuron_report
    from compolens.vision.hooked_resnet import HookedResNet

__version__ = version("compolens")
__all__ = [
    "CausalTest",
    "Concepts",
    "Explanations",
    "Formula",
    "HookedResNet",
    "Intervention",
    "PasteTest",
    "Scrubber",
    "StructuralTest",
    "Subnetwork",
    "Subroutine",
    "accuracy",
    "causal_test",
    "checkpoint_sweep",
    "edited",
    "explain",
    "explain_neurons",
    "features",
    "find_subnetwork",
    "fit_scrubber",
    "label_tokens",
    "layer_sweep",
    "losses",
    "neuron_report",
    "overlap",
    "paste_test",
    "read_activations",
    "read_blimp",
    "read_conllu",
    "read_trees",
    "sites",
    "structural_test",
    "unmasked",
    "weights",
]

# These load on first use, as they need a host or a compiler.
_LAZY = {
    "Concepts": "neurons.concepts",
    "Explanations": "neurons.explanations",
    "Formula": "neurons.formula",
    "HookedResNet": "vision.hooked_resnet",
    "PasteTest": "neurons.adversarial",
    "explain": "neurons.explain",
    "explain_neurons": "neurons.explain",
    "neuron_report": "report.neurons",
    "paste_test": "neurons.adversarial",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'compolens' has no attribute {name!r}")
    return getattr(importlib.import_module(f"compolens.{_LAZY[name]}"), name)
