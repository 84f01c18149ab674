"""The arguments and options that several commands declare."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from qstrong.config import Augmentation, Effort, Loss, Precision
from qstrong.exceptions import InvalidParameterError
lazy from qstrong.data.labels import describe_multiple_targets
lazy from qstrong.workflows.fitting import LabeledSourceConfig

_DATA_PANEL, _TRAINING_PANEL, CERTIFICATION_PANEL = "Data", "Training", "Certification"
_ESTIMATOR_OPTIONS = ("effort", "backbone", "augmentation", "epochs", "batch_size", "loss", "precision", "device")
# The limit of NumPy's RandomState, which scikit-learn's `random_state` uses.
MAX_SEED = 2**32 - 1
SAMPLE_COUNT_HELP = "Maximum number of noise samples per noise level and row."

Data = Annotated[
    str,
    Argument(help="A table, an image directory, IDX or CIFAR-10 files, an .npz file, or digits, mnist or cifar10."),
]
Model = Annotated[Path, Argument(help="The directory that train wrote, or model/ in the output directory of run.")]
OutputFile = Annotated[Path | None, Option("--out", help="Write the CSV to this file instead of standard output.")]
OutputDirectory = Annotated[Path | None, Option("--out", help="Output directory; by default a new one in runs/.")]
Force = Annotated[
    bool,
    Option(
        "--force",
        help="Replace files that this command did not write, or a model of other data. Inputs are never replaced.",
    ),
]
Device = Annotated[str | None, Option(help="PyTorch device, such as cpu or cuda:1; by default a GPU if available.")]

# A list, because the parser would otherwise take the last of several without an error.
Target = Annotated[list[str] | None, Option(help="Name of the table's label column.", rich_help_panel=_DATA_PANEL)]
Text = Annotated[
    str | None, Option(help="Name of a column of text, which is then the only input.", rich_help_panel=_DATA_PANEL)
]
TextModel = Annotated[
    str | None,
    Option(
        help="Name or directory of a sentence-transformers model, or tfidf, to represent text.",
        rich_help_panel=_TRAINING_PANEL,
    ),
]
Verified = Annotated[
    list[Path] | None,
    Option(
        help="A table of row and label, as the review page downloads it, that corrects the labels. May be repeated.",
        rich_help_panel=_DATA_PANEL,
    ),
]
SkipUnlabeled = Annotated[
    bool, Option("--skip-unlabeled", help="Skip the rows that have no label.", rich_help_panel=_DATA_PANEL)
]
Drop = Annotated[list[str] | None, Option(help="Exclude this column. May be repeated.", rich_help_panel=_DATA_PANEL)]
Keep = Annotated[
    list[str] | None,
    Option(help="Include a column that would be excluded automatically. May be repeated.", rich_help_panel=_DATA_PANEL),
]
ImageSize = Annotated[
    int | None, Option(help="Resize image files to this width and height, in pixels.", rich_help_panel=_DATA_PANEL)
]
LabelNoise = Annotated[
    float,
    Option(min=0, max=1, help="Fraction of the training and validation labels to flip.", rich_help_panel=_DATA_PANEL),
]
InputNoise = Annotated[
    float,
    Option(
        min=0, help="Scale of Student's t noise to add to training and validation inputs.", rich_help_panel=_DATA_PANEL
    ),
]
Outliers = Annotated[
    float,
    Option(
        min=0,
        max=1,
        help="Fraction of the training and validation input values to turn into gross outliers.",
        rich_help_panel=_DATA_PANEL,
    ),
]

Backbone = Annotated[
    str,
    Option(
        help="auto, tabular, mlp, conv4, slim, resnet18, or the name or directory of a Hugging Face image model.",
        rich_help_panel=_TRAINING_PANEL,
    ),
]
Sigma = Annotated[
    str | None,
    Option(help="One noise level, or several for calibration, such as 1,0.5,0.25.", rich_help_panel=_TRAINING_PANEL),
]
EffortName = Annotated[
    Effort, Option(help="Training preset. Longer training gives larger radii.", rich_help_panel=_TRAINING_PANEL)
]
AugmentationName = Annotated[
    Augmentation,
    Option(
        help="Image augmentation. crop also flips horizontally, as is usual on CIFAR-10.",
        rich_help_panel=_TRAINING_PANEL,
    ),
]
BatchSize = Annotated[
    int | None,
    Option(
        min=2,
        help="Rows per step, summed over all processes; by default chosen from the data size.",
        rich_help_panel=_TRAINING_PANEL,
    ),
]
Epochs = Annotated[
    int | None,
    Option(min=1, help="Number of epochs; by default chosen from the data size.", rich_help_panel=_TRAINING_PANEL),
]
LossName = Annotated[
    Loss, Option(help="Loss function. adaptive estimates the label noise.", rich_help_panel=_TRAINING_PANEL)
]
Seed = Annotated[
    int,
    Option(
        min=0,
        max=MAX_SEED,
        help="Random seed for splits and training, not for certification.",
        rich_help_panel=_TRAINING_PANEL,
    ),
]

PrecisionName = Annotated[
    Precision, Option(help="Numeric type in which the model is certified.", rich_help_panel=CERTIFICATION_PANEL)
]
Alpha = Annotated[float, Option(help="Failure probability of each certificate.", rich_help_panel=CERTIFICATION_PANEL)]
Radii = Annotated[str | None, Option(help="Target radii, such as 0,0.5,1.", rich_help_panel=CERTIFICATION_PANEL)]


def parse_numbers(flag: str, text: str | None) -> tuple[float, ...] | None:
    """Parse the comma-separated value `text` of `flag`, which is None if the flag was omitted."""
    try:
        return None if text is None else tuple(map(float, text.split(",")))
    except ValueError:
        raise InvalidParameterError(
            f"{flag} takes numbers separated by commas, such as 0.25,0.5, not {text!r}."
        ) from None


def parse_target(targets: Sequence[str] | None) -> str | None:
    """Return the value of --target. Raise InvalidParameterError if it was repeated with different values."""
    if len(set(targets or ())) > 1:
        raise InvalidParameterError(describe_multiple_targets(targets or ()))
    return targets[0] if targets else None


def build_labeled_source(option_values: dict[str, Any], with_text: bool = False) -> LabeledSourceConfig:
    """Return the data source that a command's options describe."""
    return LabeledSourceConfig(
        data=option_values["data"],
        target=parse_target(option_values["target"]),
        drop=tuple(option_values["drop"] or ()),
        keep=tuple(option_values["keep"] or ()),
        image_size=option_values["image_size"],
        verified=tuple(map(Path, option_values["verified"] or ())),
        skip_unlabeled=option_values["skip_unlabeled"],
        text=option_values.get("text"),
        with_text=with_text,
    )


def build_estimator_parameters(option_values: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of `QStrongClassifier` for those of a command's options that are not None."""
    parameters = {name: option_values.get(name) for name in _ESTIMATOR_OPTIONS}
    parameters["random_state"] = option_values["seed"]
    parameters |= {name: parse_numbers(f"--{name}", option_values.get(name)) for name in ("sigma", "radii")}
    return {name: value for name, value in parameters.items() if value is not None}
