"""An attack is a set of frozen settings, and is called as `attack(classifier, x, y)`."""

from advjury.attacks.adaptive import AdaptiveSquare
from advjury.attacks.apgd import APGD
from advjury.attacks.autoattack import AutoAttack
from advjury.attacks.base import Attack, StalledAttackWarning
from advjury.attacks.carlini_wagner import CarliniWagner
from advjury.attacks.custom import Custom
from advjury.attacks.deepfool import DeepFool
from advjury.attacks.engine.problem import Problem
from advjury.attacks.fab import FAB
from advjury.attacks.from_file import FromFile
from advjury.attacks.groups import Group
from advjury.attacks.hop_skip_jump import HopSkipJump
from advjury.attacks.joint import JointPGD
from advjury.attacks.patch import Patch
from advjury.attacks.penalised import Penalised, PenalisedCW, PenalisedSquare
from advjury.attacks.pgd import BIM, FGSM, PGD
from advjury.attacks.selective import FeatureMatching, OrthogonalPGD, SelectivePGD
from advjury.attacks.sparse import SparseL0
from advjury.attacks.spatial import Spatial
from advjury.attacks.square import Square
from advjury.attacks.suites import Suite, load_suite
from advjury.attacks.transfer import DIFGSM, MIFGSM, TIFGSM
from advjury.attacks.universal import Universal

__all__ = [
    "APGD",
    "BIM",
    "DIFGSM",
    "FAB",
    "FGSM",
    "MIFGSM",
    "PGD",
    "TIFGSM",
    "AdaptiveSquare",
    "Attack",
    "AutoAttack",
    "CarliniWagner",
    "Custom",
    "DeepFool",
    "FeatureMatching",
    "FromFile",
    "Group",
    "HopSkipJump",
    "JointPGD",
    "OrthogonalPGD",
    "Patch",
    "Penalised",
    "PenalisedCW",
    "PenalisedSquare",
    "Problem",
    "SelectivePGD",
    "SparseL0",
    "Spatial",
    "Square",
    "StalledAttackWarning",
    "Suite",
    "Universal",
    "load_suite",
]
