"""Every setting, and the recipes that give the training settings their values.

A training command takes one row of `RECIPES`. `--checkpoint` replaces the values that define the network and its
data, and a flag replaces any value. Each run writes the result to settings.json.
"""

import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

WAVELET_MODES = ("select", "attention")
TRAINING_MODES = (*WAVELET_MODES, "pwmad", "baseline")
DATA_MODES = (*TRAINING_MODES, "evaluate", "morph")
SCORING_MODES = (*TRAINING_MODES, "evaluate", "predict")
ALL_MODES = (*DATA_MODES, "predict")


def define_flag(default: Any, modes: tuple[str, ...], help_text: str) -> Any:
    return field(default_factory=lambda: copy.copy(default), metadata={"modes": modes, "help": help_text})


# fmt: off
@dataclass
class Settings:
    """Each `define_flag` is a command-line flag: its default, the modes that read it, and its help text."""

    mode: str
    photos: list[str] = field(default_factory=list)
    given: list[str] = field(default_factory=list)  # the names of the flags on the command line

    data: list[str] = define_flag(["demo"], DATA_MODES, "demo (drawn faces), london, congress, 3dsk, canada, a directory or a CSV list; repeat to join datasets")
    people: list[str] = define_flag([], DATA_MODES, "a namespace for the subjects of each --data, or one for all; datasets with one namespace share their subjects")
    fold: list[int] = define_flag([], DATA_MODES, "K/N: test on fold K of N subject-disjoint folds")
    cropped: bool = define_flag(False, SCORING_MODES, "the images are face crops already")
    model: str = define_flag("lbp", ("baseline", "evaluate", "predict", "morph"), "lbp, vgg16, inception-ft, inception-tfs, rgb, or your own FILE.py:Class")
    checkpoint: list[str] = define_flag([], ALL_MODES, "a run, or shipped, to use, fine-tune, or perturb against; repeat to compare")
    out: str = define_flag("", ALL_MODES, "a new output directory (default: runs/MODE-N)")
    device: str = define_flag("", ALL_MODES, "cpu or cuda (default: cuda when present)")

    recipe: str = define_flag("default", (*TRAINING_MODES, "morph"), "default, or paper for every setting that the papers state")
    head_only: bool = define_flag(False, TRAINING_MODES, "train only the last layer of --checkpoint (Aghdaie, Table 9)")
    train_on: list[str] = define_flag(["digital"], TRAINING_MODES, "any of digital, printscan, jpeg, resized")
    test_on: list[str] = define_flag(["digital"], (*TRAINING_MODES, "evaluate"), "the same choices; the first is the main result (default in training: digital,printscan)")
    seed: int = define_flag(0, TRAINING_MODES, "seeds the weights and the batches, never the split")
    resume: bool = define_flag(False, TRAINING_MODES, "continue the interrupted run in --out")

    # The values of this group come from RECIPES.
    init: str = define_flag("scratch", TRAINING_MODES, "initial weights: scratch, pretrained or a file")
    size: int = define_flag(224, TRAINING_MODES, "side of the face crop, in pixels")
    patch: int = define_flag(0, TRAINING_MODES, "train on random patches of this side; 0 for the whole crop")
    fresh: int = define_flag(0, TRAINING_MODES, "online morphs in each epoch (default: none for a dataset that has its own morphs)")
    augment: float = define_flag(0.0, TRAINING_MODES, "scales the probability of every data augmentation, and of the hardest online morphs; 0 for none")
    contrast: bool = define_flag(True, TRAINING_MODES, "normalize each image by its own mean and standard deviation")
    epochs: int = define_flag(1, TRAINING_MODES, "passes over the training data")
    batch_size: int = define_flag(32, TRAINING_MODES, "images in a step, an even number; neither paper gives one")
    lr: float = define_flag(1e-3, TRAINING_MODES, "Adam's peak learning rate")
    schedule: str = define_flag("cycle", TRAINING_MODES, "cycle (warm up, then decay to 0), step (a tenth every 20 epochs) or constant")
    weight_decay: float = define_flag(0.0, TRAINING_MODES, "Adam's L2 penalty")
    patience: int = define_flag(0, TRAINING_MODES, "stop early after this many epochs without a lower validation loss; 0 for never")

    wavelet: str = define_flag("haar", WAVELET_MODES, "any discrete PyWavelets name; the paper names none")
    keep: int = define_flag(6, WAVELET_MODES, "how many of the 48 sub-bands to keep")
    bands: list[str] = define_flag([], WAVELET_MODES, "skip the selection and use these, such as HL.LL.LL,HH.LH.LL")
    lasso: list[float] = define_flag([], WAVELET_MODES, "Eq. 2's lambda, or several to search (default: proximal steps; paper: 0.003)")
    margin: float = define_flag(0.5, (*WAVELET_MODES, "baseline"), "ArcFace's margin, in radians")
    attention: list[str] = define_flag(["cbam@conv2d_3b"], ("attention",), "cbam, soft or self @ conv2d_3b, conv2d_4b or mixed_7a")
    pixel_weight: float = define_flag(0.5, ("pwmad",), "the weight of the pixel-wise term of the loss")
    scores: list[str] = define_flag([], ("evaluate",), "CSV files with label and score columns: pooled if their images differ, and compared if not")
    explain: bool = define_flag(False, ("predict",), "save heat maps")
    alpha: float = define_flag(0.5, ("morph",), "the weight of the second face")

    @property
    def network(self) -> str:
        """The name of this command's network in RECIPES."""
        if self.mode != "baseline":
            return "pwmad" if self.mode == "pwmad" else "wavelet"
        return "custom" if ".py:" in self.model else "wavelet" if self.model == "rgb" else self.model

    @property
    def weights_classes(self) -> bool:
        """Of the papers' losses, only PW-MAD's has class weights."""
        return self.recipe == "default" or self.network in ("pwmad", "custom")

    @property
    def scales_features(self) -> bool:
        """Damer standardizes only the VGG16 features."""
        return self.recipe == "default" or self.network == "vgg16"

    @property
    def estimates_batch_norm(self) -> bool:
        """Whether the wavelet detector's batch norm statistics are measured again on whole crops after each epoch."""
        return self.network == "wavelet" and (self.patch > 0 or self.recipe == "default") and not self.head_only


class Recipe(NamedTuple):
    init: str
    size: int
    patch: int
    fresh: int
    augment: float
    contrast: bool
    epochs: int
    batch_size: int
    lr: float
    schedule: str
    weight_decay: float
    patience: int


# "demo" replaces "default" on drawn faces, to finish in a minute or two with no download. "paper" is Aghdaie's
# section IV-B and Damer's sections 3.1 and 3.2. Their map sizes imply the input sizes; docs/papers.md lists our guesses.
RECIPES = {
    #                                    init          size patch fresh augment contrast epochs batch lr   schedule    decay patience
    ("wavelet", "default"):       Recipe("scratch",    224, 80,   2048, 0.0,    True,    3,     32,   3e-4, "cycle",    1e-5, 0),
    ("wavelet", "demo"):          Recipe("scratch",    96,  76,   400,  0.0,    True,    4,     32,   1e-3, "cycle",    1e-5, 0),
    ("wavelet", "paper"):         Recipe("scratch",    512, 0,    0,    0.0,    False,   150,   32,   1e-3, "step",     0.0,  0),
    ("pwmad", "default"):         Recipe("pretrained", 224, 96,   1024, 1.0,    True,    12,    32,   4e-4, "cycle",    1e-5, 0),
    ("pwmad", "demo"):            Recipe("scratch",    96,  48,   800,  0.0,    True,    6,     32,   2e-3, "cycle",    1e-5, 0),
    ("pwmad", "paper"):           Recipe("pretrained", 224, 0,    0,    0.0,    False,   100,   32,   1e-4, "constant", 1e-5, 10),
    ("lbp", "default"):           Recipe("scratch",    64,  0,    0,    0.0,    True,    40,    32,   1e-3, "cycle",    0.01, 0),
    ("lbp", "paper"):             Recipe("scratch",    64,  0,    0,    0.0,    True,    40,    32,   1e-3, "cycle",    0.01, 0),
    ("vgg16", "default"):         Recipe("pretrained", 224, 0,    0,    0.0,    True,    40,    32,   1e-3, "cycle",    0.01, 0),
    ("vgg16", "paper"):           Recipe("pretrained", 224, 0,    0,    0.0,    True,    40,    32,   1e-3, "cycle",    0.01, 0),
    ("inception-ft", "default"):  Recipe("pretrained", 299, 0,    0,    0.0,    True,    40,    32,   1e-3, "cycle",    0.01, 0),
    ("inception-ft", "paper"):    Recipe("pretrained", 299, 0,    0,    0.0,    True,    100,   32,   1e-4, "constant", 1e-5, 10),
    ("inception-tfs", "default"): Recipe("scratch",    224, 96,   2048, 0.5,    True,    8,     32,   3e-4, "cycle",    1e-5, 0),
    ("inception-tfs", "demo"):    Recipe("scratch",    96,  0,    300,  0.0,    True,    9,     32,   5e-4, "cycle",    1e-5, 0),
    ("inception-tfs", "paper"):   Recipe("scratch",    299, 0,    0,    0.0,    True,    100,   32,   1e-4, "constant", 1e-5, 10),
}
PAPER_LAMBDA = 0.003
# fmt: on


def get_recipe(network: str, recipe: str, is_demo: bool) -> Recipe:
    if network == "custom":  # a user's network is trained as PW-MAD is, from its own initial weights
        return get_recipe("pwmad", recipe, is_demo)._replace(init="scratch")
    if not is_demo or (network, "demo") not in RECIPES:
        return RECIPES[network, recipe]
    return RECIPES[network, "demo"] if recipe == "default" else RECIPES[network, recipe]._replace(init="scratch")


def get_min_size(attention: list[str]) -> int:
    """The smallest input of the Inception networks. A block at mixed_7a needs 139 pixels for a 3 x 3 feature map."""
    return 139 if any(name.endswith("@mixed_7a") for name in attention) else 75


def apply_recipe(overrides: dict[str, Any]) -> Settings:
    """The settings of a training command: its recipe, under `overrides` from the checkpoint and the flags."""
    settings = Settings(**overrides)
    values = get_recipe(settings.network, settings.recipe, settings.data == ["demo"])._asdict()
    values["test_on"] = ["digital", "printscan"]
    if settings.recipe == "paper" and settings.network == "wavelet":
        values["lasso"] = [PAPER_LAMBDA]
    settings = Settings(**values | overrides)
    if settings.mode == "attention":  # enlarge the input until every block has positions to choose among
        min_size = get_min_size(settings.attention)
        if "size" not in settings.given:
            settings.size = max(settings.size, min_size)
        if "patch" not in settings.given and settings.patch:
            settings.patch = max(settings.patch, min_size)
    if "patch" not in overrides and settings.patch >= settings.size:
        settings.patch = 0
    return settings


def describe_departures(settings: Settings) -> str:
    """One line that names each setting whose value differs from the paper's."""
    stated = get_recipe(settings.network, "paper", is_demo=False)._asdict()
    del stated["batch_size"]  # neither paper states one
    if settings.network == "wavelet":
        stated |= {"init": "pretrained", "margin": 0.5}
    if settings.network == "pwmad":
        stated["pixel_weight"] = 0.5
    if settings.checkpoint:
        del stated["init"]
    elif settings.mode in WAVELET_MODES:
        stated |= {"lasso": [PAPER_LAMBDA], "keep": 6}
    actual = vars(settings)
    changes = [f"{name} {actual[name]} (paper: {value})" for name, value in stated.items() if actual[name] != value]
    if settings.network == "wavelet" and settings.schedule == "cycle":
        changes.append("ArcFace's scale and margin ramp up (paper: constant)")
    if settings.estimates_batch_norm:
        changes.append("batch norm is re-estimated after each epoch")
    if settings.weights_classes and settings.network not in ("pwmad", "custom"):
        changes.append("class weights (paper: none)")
    if settings.scales_features and settings.network in ("lbp", "inception-ft"):
        changes.append("standardized features (paper: raw)")
    line = ", ".join(changes).replace("lasso []", "lasso by proximal steps")
    return f"Departs from the paper: {line or 'only in the data'}"
