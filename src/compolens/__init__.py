"""Does a neural network solve its task by composing parts?"""

from importlib.metadata import version

from compolens.hosts.activations import edited, read_activations, sites
from compolens.hosts.weights import unmasked, weights
from compolens.subnetworks import accuracy, losses
from compolens.subnetworks.find import find_subnetwork
from compolens.subnetworks.structural import Subroutine, structural_test
from compolens.subnetworks.structural_result import StructuralTest
from compolens.subnetworks.subnetwork import Subnetwork, overlap

__version__ = version("compolens")
__all__ = [
    "StructuralTest",
    "Subnetwork",
    "Subroutine",
    "accuracy",
    "edited",
    "find_subnetwork",
    "losses",
    "overlap",
    "read_activations",
    "sites",
    "structural_test",
    "unmasked",
    "weights",
]
