# The public names. Type checkers read this file, and __init__.py imports each on first use.

from .composition.parts import Part as Part
from .composition.result import CompositionTest as CompositionTest
from .composition.run import composition_test as composition_test
from .hosts.sites.editing import sites as sites
from .run.reading import read_activations as read_activations
from .hosts.weights.naming import unmasked as unmasked, weights as weights
from .hypernets.learners.hypernetwork import Hypernetwork as Hypernetwork
from .hypernets.learners.meta_learners import ANIL as ANIL, MAML as MAML
from .hypernets.learners.training import MetaTraining as MetaTraining, meta_train as meta_train
from .hypernets.experts.matching import ModuleMatch as ModuleMatch, match_modules as match_modules
from .hypernets.experts.probe import ExpertProbe as ExpertProbe, probe_experts as probe_experts
from .hypernets.probes.attention import (
    AttentionProbe as AttentionProbe,
    probe_attention as probe_attention,
)
from .hypernets.probes.decode import Decodability as Decodability, decode_codes as decode_codes
from .hypernets.probes.reading import read_codes as read_codes
from .hypernets.probes.task_vectors import (
    TaskVectors as TaskVectors,
    fit_task_vectors as fit_task_vectors,
)
from .hypernets.probes.vector_test import (
    TaskVectorTest as TaskVectorTest,
    task_vector_test as task_vector_test,
)
from .hypernets.recovery.alignment import (
    Alignment as Alignment,
    module_alignment as module_alignment,
)
from .hypernets.recovery.combinations import (
    CombinationTest as CombinationTest,
    combination_test as combination_test,
)
from .hypernets.recovery.table_result import CombinationScores as CombinationScores
from .hypernets.recovery.recover import (
    RecoveredModules as RecoveredModules,
    recover_modules as recover_modules,
)
from .units.blocks import edited as edited
from .units.blocks import regions as regions
from .run.head_means import heads_at_mean as heads_at_mean
from .loading import load as load
from .neurons.causal.adversarial import paste_test as paste_test
from .neurons.causal.paste_result import PasteTest as PasteTest
from .neurons.causal.ablation import concept_test as concept_test
from .neurons.causal.result import ConceptTest as ConceptTest
from .neurons.concepts.vocabulary import Concepts as Concepts
from .neurons.explain import explain as explain, explain_neurons as explain_neurons
from .neurons.results.explanations import Explanations as Explanations
from .neurons.formula import Formula as Formula
from .neurons.results.sites import SiteExplanations as SiteExplanations
from .report.neurons import neuron_report as neuron_report
from .report.results import write_report as write_report
from .run.scores import accuracy as accuracy, losses as losses, metrics as metrics
from .subnetworks.subnetwork import overlap as overlap
from .subnetworks.find import find_subnetwork as find_subnetwork
from .subnetworks.paths.result import PathTest as PathTest
from .subnetworks.paths.run import path_test as path_test
from .subnetworks.ranking.faithfulness import (
    Faithfulness as Faithfulness,
    faithfulness as faithfulness,
)
from .subnetworks.ranking.result import Ranking as Ranking
from .subnetworks.ranking.run import rank_units as rank_units
from .subnetworks.structural.result import StructuralTest as StructuralTest
from .subnetworks.structural.run import structural_test as structural_test
from .subnetworks.structural.data.subroutine import Subroutine as Subroutine
from .subnetworks.subnetwork import Subnetwork as Subnetwork
from .support.codes import SupportReport as SupportReport, check_support as check_support
from .support.latents import (
    LatentSupport as LatentSupport,
    check_latent_support as check_latent_support,
)
from .support.model import CompositionalModel as CompositionalModel
from .support.sufficient import (
    SufficientSupport as SufficientSupport,
    check_sufficient_support as check_sufficient_support,
)
from .support.tables.check import check_factors as check_factors
from .support.tables.result import FactorReport as FactorReport
from .support.tables.split import split_factors as split_factors
from .syntax import features as features
from .syntax.causal.result import CausalTest as CausalTest
from .syntax.causal.run import (
    causal_test as causal_test,
    checkpoint_sweep as checkpoint_sweep,
    layer_sweep as layer_sweep,
)
from .syntax.erasers.fit import fit_scrubber as fit_scrubber
from .syntax.erasers.intervention import Intervention as Intervention
from .syntax.erasers.scrubber import Scrubber as Scrubber
from .syntax.labelling import label_tokens as label_tokens
from .text.blimp import read_blimp as read_blimp
from .text.treebanks import read_conllu as read_conllu, read_trees as read_trees
from .vision.hooked_resnet import HookedResNet as HookedResNet

__version__: str
