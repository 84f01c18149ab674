"""The scikit-learn classifier: training under label noise, prediction and certification."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import nn

from qstrong.config import (
    DEFAULT_RECIPE,
    TABULAR_RECIPE,
    Augmentation,
    ClipSchedule,
    Effort,
    Loss,
    Precision,
    SamplingConfig,
    TrainingConfig,
)
from qstrong.data import Preprocessor, encode_labels, fit_encoding
from qstrong.estimators import serialization, storage
from qstrong.estimators.arguments import check_row_count, draw_seed, get_pandas_index
from qstrong.estimators.hamiltonian import Perturbation, certify_network, export_network
from qstrong.estimators.inference import (
    build_smoothed_classifier,
    compute_network_outputs,
    get_device_noise,
    quantize_classifier,
)
from qstrong.estimators.job_fingerprint import compute_job_fingerprint
from qstrong.estimators.schedule_selection import calibrate_on_device, calibrate_schedule, plan_schedule
from qstrong.estimators.threat_model import describe_threat_model
from qstrong.estimators.training_rows import expand_issue_frame, select_weighted_rows
from qstrong.exceptions import InvalidParameterError
from qstrong.label_noise import build_issue_frame, check_same_index, check_verified_mask, estimate_noise_rate
from qstrong.models import TABULAR_BACKBONE, QStrongNetwork, resolve_backbone
from qstrong.quantum import DeviceNoise, QiskitProgram
from qstrong.smoothing import Certificates, GapSchedule, Smoothed
from qstrong.smoothing.device_policy import check_int8_support
from qstrong.smoothing.input_validation import convert_to_weights, encode_known_labels
from qstrong.smoothing.outputs import GapName
from qstrong.smoothing.target_radii import check_radii
from qstrong.training import Checkpoint, TrainingData, TrainingWeights, convert_class_weight, fit_network
from qstrong.utils.devices import resolve_device, use_seed
from qstrong.utils.distributed import get_distributed_context
from qstrong.utils.io import check_parent_directories
from qstrong.utils.validation import check_choice

# Lazily encoded inputs are certified in chunks of at most this many elements, to bound memory.
_ELEMENTS_PER_CHUNK = 2**26


class QStrongClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that trains under label noise, finds label issues, and certifies an ℓ₂ radius per prediction.

    The base classifier is a backbone with a quantum head, trained under Gaussian noise. `certify` applies randomized
    smoothing to it. `X` is a table (a DataFrame or 2-D array) or a batch of images (NHW, NHWC or NCHW).

    Args:
        effort: The training preset: "quick", "standard" or "best". It trades time for larger radii, and sets the
            defaults of `epochs`, `batch_size` and `sigma`, adversarial training, and the size of the calibration.
        backbone: "auto" is "tabular" for tables and "conv4" for images. Also "mlp", "slim", "resnet18", the name or
            directory of a Hugging Face image model (which is frozen), or an `nn.Module` that returns one feature vector
            per input. A module is copied, not modified.
        sigma: The noise levels to train at. Calibration selects a schedule from several; one number or a `GapSchedule`
            is used as it is. For the tabular backbone the default is powers of two from 1/32 to between 1 and 4 times
            the columns' spread. It is (0.25, 0.125) for other tables and images under 16 pixels a side, 0.25 for a
            pretrained backbone, and otherwise the preset's, (0.5, 0.25) at standard effort.
        radii: The target radii of calibration. The default is 0, σ/2, σ, …, 3σ for the largest σ. With the tabular
            backbone's default levels it is 0, 0.05, 0.1, 0.25, 0.5, 1, …, 2σ.
        scale: Input units per unit of radius: one number, or for a table one per column.
        class_weight: "balanced", or a dict from labels to weights. A weight multiplies the odds of its class in every
            prediction. "balanced" gives all classes the same prior, which maximizes balanced accuracy.
        loss: "adaptive" is cross-entropy against the posterior over the true class. "cross_entropy", "huber",
            "printed_huber", "catoni", "phuber" and "gce" use the given labels; see `qstrong.losses`.
        quantile: The initial and final quantile of per-sample gradient clipping; (1, 1) clips nothing. By default the
            adaptive loss with `steering="time"` is not clipped, and anything else uses (0.95, 0.8).
        steering: The clipping schedule. "time" moves the quantile linearly; "gap" moves it toward the final quantile
            while the running spectral gap is small.
        consistency: The weight of the consistency loss between two noise samples of an input. With 0, training draws
            one sample and takes about half the time. The default is 0 for the tabular backbone, and otherwise 1.
        augmentation: For images, "warp" (a small random affine map), "crop" (random crop and horizontal flip) or
            "none".
        epochs: By default 70 for a thousand rows, 11 for 60,000 and 3 for a million, at standard effort. The
            tabular backbone takes a quarter more.
        batch_size: By default about twice the square root of the row count, and at least 64. The tabular backbone takes
            twice that.
        learning_rate: The peak learning rate of AdamW, between a linear warm-up and a cosine decay. The default is
            0.015 for the tabular backbone, and otherwise 0.003.
        weight_decay: By default inversely proportional to the learning rate and the number of steps.
        gate: The gap that the schedule's gate reads: "spectral", "metric" or "margin".
        precision: The precision of the certified base classifier, "float32", "bfloat16", "float16" or "int8". int8 runs
            on an x86-64 CPU, with scales from the training rows.
        device: A PyTorch device. The default is a CUDA GPU if there is one, and otherwise the CPU.
        progress: Whether to show progress bars. By default they are shown in terminals and notebooks.
        random_state: Seeds training and calibration. It never seeds the noise of `certify`.

    Attributes:
        classes_: The distinct labels, in the order of the columns of `predict_proba`.
        label_issues_: The result of `find_label_issues` for the training rows. It is not saved with the model.
        label_noise_: The estimated fraction of incorrect labels among the checked rows; NaN if none was checked.
        history_: A DataFrame with a row per epoch: `epoch`, running means of `loss`, `agreement` (training accuracy on
            the given labels), `gap` and the clipping `threshold`, the clipping `quantile`, and `learning_rate`.
        network_: The base classifier, a PyTorch module on encoded inputs.
        smoothed_: The `Smoothed` classifier that `certify` runs, with its `schedule` and `calibration`.
        coverage_: The threat model as text: the units of a radius, and the features that it does not cover.
        radii_: The target radii for which the schedule was selected.
        checkpoint_: The path of this fit's checkpoint, or None. It may be deleted once the model is saved.
        data_fingerprints_: Hashes of the whole training data, which the command line sets; empty after `fit`.
        checksum_: The checksum of the saved model if this one was loaded, and otherwise None.

    Examples:
        >>> from sklearn.datasets import make_blobs
        >>> from qstrong import QStrongClassifier
        >>> X, y = make_blobs(120, centers=[[6, 0], [0, 6]], random_state=0)
        >>> y[7] = 1 - y[7]
        >>> classifier = QStrongClassifier(epochs=15, sigma=0.25, random_state=0).fit(X, y)
        >>> classifier.label_issues_.query("is_issue").index.tolist()
        [7]
        >>> classifier.predict([[6, 0], [0, 6]]).tolist()
        [0, 1]
        >>> certificates = classifier.certify([[6, 0], [0, 6]], n=1_000)
        >>> certificates.prediction.tolist(), bool((certificates.radius > 0.25).all())
        ([0, 1], True)

    References:
        Cohen, Rosenfeld and Kolter (2019), "Certified Adversarial Robustness via Randomized Smoothing".

        Jeong and Shin (2020), "Consistency Regularization for Certified Robustness of Smoothed Classifiers".

        Salman et al. (2019), "Provably Robust Deep Learning via Adversarially Trained Smoothed Classifiers".
    """

    classes_: np.ndarray
    target_name_: str | None
    preprocessor_: Preprocessor
    network_: QStrongNetwork
    smoothed_: Smoothed
    radii_: tuple[float, ...]
    coverage_: str
    label_issues_: pd.DataFrame
    label_noise_: float
    history_: pd.DataFrame
    data_fingerprints_: tuple[str, ...]
    checksum_: str | None
    checkpoint_: Path | None

    def __init__(
        self,
        *,
        effort: Effort = TrainingConfig.effort,
        backbone: str | nn.Module = "auto",
        sigma: float | tuple[float, ...] | GapSchedule | None = None,
        radii: tuple[float, ...] | None = None,
        scale: Any = None,
        class_weight: Literal["balanced"] | Mapping[Any, float] | None = None,
        loss: Loss = TrainingConfig.loss,
        quantile: tuple[float, float] | None = TrainingConfig.quantile,
        steering: ClipSchedule = TrainingConfig.steering,
        consistency: float | None = None,
        augmentation: Augmentation = TrainingConfig.augmentation,
        epochs: int | None = TrainingConfig.epochs,
        batch_size: int | None = TrainingConfig.batch_size,
        learning_rate: float | None = None,
        weight_decay: float | None = TrainingConfig.weight_decay,
        gate: GapName = "spectral",
        precision: Precision = "float32",
        device: str | None = None,
        progress: bool | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.effort = effort
        self.backbone = backbone
        self.sigma = sigma
        self.radii = radii
        self.scale = scale
        self.class_weight = class_weight
        self.loss = loss
        self.quantile = quantile
        self.steering = steering
        self.consistency = consistency
        self.augmentation = augmentation
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.gate = gate
        self.precision = precision
        self.device = device
        self.progress = progress
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any,
        checkpoints: str | Path | None = None,
        *,
        sample_weight: Any = None,
        verified_mask: Any = None,
    ) -> Self:
        """Train under noise, estimate the label noise, and calibrate the schedule on a validation split.

        If it raises, the classifier keeps its previous fit.

        Args:
            X: A table or a batch of images.
            y: One label per row, of at least two classes.
            checkpoints: A directory for the training state. A later call with the same data and parameters resumes
                from it; `radii`, `gate` and `precision` may differ.
            sample_weight: A weight of at least 0 for each row. A row of weight 0 is left out, and its label is not
                checked.
            verified_mask: True for each row whose label is known to be correct. Such a label is never corrected.

        Returns:
            This classifier.

        Raises:
            InvalidParameterError: A constructor parameter is invalid, or training diverged.
            InvalidDataError: `X` or `y` is malformed, or their lengths differ.
            UnsupportedModelError: `backbone` cannot be used on `X`.
            CorruptModelError: The checkpoint cannot be read.
        """
        # Fit a new instance, so that a failure cannot leave this one partially updated.
        fitted = type(self)(**self.get_params(deep=False))
        check_choice("gate", self.gate, get_args(GapName))
        if self.precision == "int8":
            check_int8_support()
        device = resolve_device(self.device)
        data = fitted._encode_training_data(X, y, sample_weight, verified_mask)
        config = fitted._build_training_config()
        weighted_data, row_indices = select_weighted_rows(data, fitted.classes_)
        checkpoint = fitted._open_checkpoint(checkpoints, weighted_data)
        with use_seed(checkpoint.seed, device), torch.enable_grad():
            issues = fitted._train_and_calibrate(weighted_data, config, checkpoint, device)
        given_labels = fitted.classes_[data.labels]
        fitted.label_issues_ = expand_issue_frame(issues, row_indices, given_labels, get_pandas_index(X, y))
        self.__dict__.update(vars(fitted))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict with the base classifier: fast, deterministic, never abstaining, and with no input radius.

        Args:
            X: Inputs with the columns or image format of the training data.

        Returns:
            One element of `classes_` per row.
        """
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Compute the base classifier's class probabilities, without noise.

        Args:
            X: Inputs with the columns or image format of the training data.

        Returns:
            An array of shape (rows, classes), with columns in the order of `classes_`.
        """
        encoded_inputs = self.encode_inputs(X)
        return compute_network_outputs(self.network_, encoded_inputs).logits.double().softmax(1).numpy()

    def gap(self, X: Any) -> np.ndarray:
        """Compute the spectral gap Δ = λ₂ − λ₁ of each row's Hamiltonian. It is trained to increase with confidence.

        Args:
            X: Inputs with the columns or image format of the training data.

        Returns:
            One non-negative number per row.
        """
        encoded_inputs = self.encode_inputs(X)
        return compute_network_outputs(self.network_, encoded_inputs).gap.double().numpy()

    def certify(
        self,
        X: Any,
        n: int = SamplingConfig.n,
        alpha: float = SamplingConfig.alpha,
        radii: Iterable[float] | None = None,
        seed: int | None = None,
        progress: bool | None = None,
    ) -> Certificates:
        """Predict with the smoothed classifier, and certify an ℓ₂ radius for each row.

        A radius belongs to the result's `prediction`, which may differ from that of `predict`. `coverage_` states its
        units.

        Args:
            X: Inputs with the columns or image format of the training data.
            n: The maximum number of noise samples per row and noise level, after the selection sample.
            alpha: The probability that one row's certificate is false.
            radii: Target radii. Sampling stops for a row once more samples are unlikely to certify the next one. The
                radius is then still a valid lower bound, but usually smaller than with all `n` samples.
            seed: Makes the call repeatable. A certificate does not hold against an attacker who knows the seed.
            progress: Whether to show a progress bar. The default is the classifier's `progress`.

        Returns:
            The certificates, with this classifier's labels and the index of `X`.

        Raises:
            InvalidParameterError: `n`, `alpha`, `radii` or `seed` is invalid.
            InvalidDataError: `X` does not match the training data.
        """
        encoded_inputs = self.encode_inputs(X)
        radii = None if radii is None else check_radii(radii)
        progress = self.progress if progress is None else progress
        if isinstance(encoded_inputs, np.ndarray):
            chunk_size = len(encoded_inputs)
        else:
            chunk_size = max(1, _ELEMENTS_PER_CHUNK // math.prod(encoded_inputs.shape[1:]))
        chunks = []
        for start in range(0, len(encoded_inputs), chunk_size):
            # Each chunk has its own seed, so that identical chunks also get independent noise.
            chunk_seed = None if seed is None else seed + start
            batch = encoded_inputs[start : start + chunk_size]
            chunks.append(self.smoothed_.certify(batch, n, alpha, radii, chunk_seed, progress))
        return replace(self.annotate_certificates(Certificates.concatenate(chunks)), index=get_pandas_index(X))

    def certify_hamiltonian(self, X: Any, *, perturbation: Perturbation = "hamiltonian") -> np.ndarray:
        """Compute, for each row, the norm of Hamiltonian error below which `predict` cannot change.

        The bound is in closed form, with no sampling and no failure probability. It covers errors in the quantum head,
        not in the input.

        Args:
            X: Inputs with the columns or image format of the training data.
            perturbation: "hamiltonian" bounds the spectral norm of any Hermitian error in the row's Hamiltonian, as
                `export_qiskit` returns it and in the units of `gap`. "operators" bounds ‖Σₖ δAₖ²‖^½ for errors δAₖ in
                the head's operators. That norm is at most the Euclidean norm of the change to the parameter
                `network_.head.hamiltonian.operators`.

        Returns:
            One float64 radius per row. It is 0 for a tie, a degenerate ground state or a non-finite value, and if
            `predict` differs from the prediction of the head in float64.

        Raises:
            InvalidParameterError: `perturbation` is invalid.
            InvalidDataError: `X` does not match the training data.

        Examples:
            >>> from sklearn.datasets import make_blobs
            >>> from qstrong import QStrongClassifier
            >>> X, y = make_blobs(120, centers=[[6, 0], [0, 6]], random_state=0)
            >>> classifier = QStrongClassifier(epochs=15, sigma=0.25, random_state=0).fit(X, y)
            >>> radii = classifier.certify_hamiltonian(X[:2])
            >>> ((radii > 0) & (radii < classifier.gap(X[:2]) / 2)).tolist()
            [True, True]
        """
        check_choice("perturbation", perturbation, get_args(Perturbation))
        encoded_inputs = self.encode_inputs(X)
        return certify_network(self.network_, encoded_inputs, perturbation)

    def export_qiskit(self, X: Any) -> list[QiskitProgram]:
        """Export each row's Hamiltonian, a circuit that prepares its ground state, and the class observables to Qiskit.

        The backbone and the ground state are computed classically, so there is no quantum speed-up.

        Args:
            X: Inputs with the columns or image format of the training data.

        Returns:
            One program per row. The expectation values of its `observables` after its `circuit` are the row's logits.

        Raises:
            MissingDependencyError: Qiskit is not installed.
            InvalidDataError: `X` does not match the training data, or a row's Hamiltonian is not finite.

        Examples:
            >>> from qiskit.primitives import StatevectorEstimator
            >>> from sklearn.datasets import make_blobs
            >>> from qstrong import QStrongClassifier
            >>> X, y = make_blobs(120, centers=[[6, 0], [0, 6]], random_state=0)
            >>> classifier = QStrongClassifier(epochs=15, sigma=0.25, random_state=0).fit(X, y)
            >>> programs = classifier.export_qiskit([[6, 0], [0, 6]])
            >>> job = StatevectorEstimator().run([(program.circuit, program.observables) for program in programs])
            >>> [int(result.data.evs.argmax()) for result in job.result()]
            [0, 1]
        """
        encoded_inputs = self.encode_inputs(X)
        return export_network(self.network_, encoded_inputs)

    def calibrate_for_device(self, X: Any, y: Any, noise: DeviceNoise) -> Self:
        """Return a classifier whose certificates cover the quantum head as it runs on a modeled device.

        The channels, readout error and shots become part of the base classifier, drawn independently for each noise
        sample. The noise levels, thresholds and gate are calibrated again under them. `predict`, `predict_proba`,
        `certify_hamiltonian` and `export_qiskit` still use the noiseless head.

        Args:
            X: Validation inputs, of which at most 1,000 are used. Do not use the inputs that will be certified.
            y: The label of each input, from `classes_`.
            noise: The device.

        Returns:
            A new classifier that shares this one's network. The certificates of this one do not apply to it.

        Raises:
            InvalidParameterError: `noise` is not a `DeviceNoise`.
            InvalidDataError: `X` does not match the training data, or `y` does not hold one class for each row.

        Examples:
            >>> from sklearn.datasets import make_blobs
            >>> from qstrong import DeviceNoise, QStrongClassifier
            >>> X, y = make_blobs(150, centers=[[6, 0], [0, 6]], random_state=0)
            >>> classifier = QStrongClassifier(epochs=15, sigma=0.25, random_state=0).fit(X[:120], y[:120])
            >>> on_device = classifier.calibrate_for_device(X[120:], y[120:], DeviceNoise(0.01, shots=100))
            >>> certificates = on_device.certify([[6, 0], [0, 6]], n=1_000)
            >>> certificates.prediction.tolist(), certificates.device_noise
            ([0, 1], 'DeviceNoise(depolarizing=0.01, dephasing=0.0, readout_error=0.0, shots=100)')
        """
        if not isinstance(noise, DeviceNoise):
            raise InvalidParameterError(f"noise must be a DeviceNoise, not a {type(noise).__name__}.")
        encoded_inputs = self.encode_inputs(X)
        check_same_index("y", y, get_pandas_index(X))
        labels, seed = encode_known_labels(y, len(encoded_inputs), self.classes_), draw_seed(self.random_state)
        on_device = copy.copy(self)
        on_device.checksum_ = None
        on_device.smoothed_ = calibrate_on_device(
            self.smoothed_, noise, encoded_inputs, labels, self.radii_, self.effort, seed, self.progress
        )
        return on_device

    def save(self, path: str | Path) -> None:
        """Write the model as JSON and safetensors, for `qstrong.load`.

        A previous model at `path` is replaced atomically, and checkpoints there are deleted. `label_issues_` is not
        saved, because it holds the training rows' index and labels.

        Args:
            path: The model directory. It is created if necessary.

        Raises:
            OutputConflictError: `path` contains a `model.json` that is not a qstrong model.
            InvalidDataError: A label or parameter is not JSON serializable.
        """
        check_is_fitted(self)
        storage.write_model(Path(path), serialization.serialize_classifier(self))

    def encode_inputs(self, X: Any) -> Any:
        """Return `X` as the float32 inputs of `network_`, in the units of a radius. Images may be encoded lazily."""
        check_is_fitted(self)
        return self.preprocessor_.transform_lazily(X)

    def annotate_certificates(self, certificates: Certificates) -> Certificates:
        """Return `certificates` from `smoothed_` with this classifier's labels, units and unperturbed features."""
        return replace(
            certificates,
            classes=self.classes_,
            units=self.preprocessor_.units,
            held_fixed=self.preprocessor_.held_fixed,
            column_scales=self.preprocessor_.column_scales,
        )

    @property
    def device_noise_(self) -> DeviceNoise | None:
        """The device that `certify` covers if this classifier is from `calibrate_for_device`, and otherwise None."""
        return get_device_noise(self.smoothed_)

    @property
    def n_features_in_(self) -> int:
        """The number of input features seen in `fit`."""
        return self.preprocessor_.n_features

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The column names seen in `fit`. It is defined only if `X` had names."""
        if self.preprocessor_.feature_names is None:
            raise AttributeError("The classifier was not fitted on named columns.")
        return np.array(self.preprocessor_.feature_names, dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _encode_training_data(self, X: Any, y: Any, sample_weight: Any, verified_mask: Any) -> TrainingData:
        """Fit the preprocessor and the classes, and validate the arguments of `fit`."""
        self.preprocessor_ = fit_encoding(X, self.scale)
        self.classes_, labels = encode_labels(y, get_pandas_index(X))
        self.target_name_ = y.name if isinstance(y, pd.Series) and isinstance(y.name, str) else None
        encoded_inputs, index = self.preprocessor_.transform_lazily(X), get_pandas_index(X, y)
        check_row_count("X", len(encoded_inputs), len(labels))
        check_same_index("sample_weight", sample_weight, index)
        weights = TrainingWeights(
            convert_class_weight(self.class_weight, self.classes_),
            None if sample_weight is None else convert_to_weights(sample_weight, len(labels)),
        )
        verified_mask = check_verified_mask(verified_mask, len(labels), index)
        return TrainingData(encoded_inputs, labels, verified_mask, weights, self.preprocessor_.perturbation_mask)

    def _build_training_config(self) -> TrainingConfig:
        parameters = {field.name: getattr(self, field.name) for field in fields(TrainingConfig)}
        is_tabular = resolve_backbone(self.backbone, self.preprocessor_.shape) == TABULAR_BACKBONE
        for name in ("learning_rate", "consistency"):
            if parameters[name] is None:
                parameters[name] = getattr(TABULAR_RECIPE if is_tabular else DEFAULT_RECIPE, name)
        return TrainingConfig(**parameters)

    def _open_checkpoint(self, directory: str | Path | None, data: TrainingData) -> Checkpoint:
        self.checkpoint_, self.checksum_, self.data_fingerprints_ = None, None, ()
        if directory is not None:
            parameters = serialization.serialize_parameters(self)
            row_values = np.column_stack(
                [data.labels, data.verified_mask, data.weights.get_row_weights(len(data.labels))]
            )
            fingerprint = compute_job_fingerprint(data.inputs, row_values, parameters, self.backbone)
            get_distributed_context().check_same_fingerprint(fingerprint)
            self.checkpoint_ = Path(directory, f"checkpoint-{fingerprint}.pt")
            check_parent_directories(self.checkpoint_)
        return Checkpoint(self.checkpoint_, draw_seed(self.random_state))

    def _train_and_calibrate(
        self, data: TrainingData, config: TrainingConfig, checkpoint: Checkpoint, device: torch.device
    ) -> pd.DataFrame:
        """Set the network, the schedule and the attributes that describe them. Return the label issues of `data`."""
        rng, input_shape = np.random.default_rng([checkpoint.seed, 2]), self.preprocessor_.shape
        backbone = resolve_backbone(self.backbone, input_shape)
        plan = plan_schedule(self.sigma, self.radii, backbone, self.effort, data)
        standardize_input = self.scale is not None and len(input_shape) == 1
        network = QStrongNetwork.from_backbone(backbone, input_shape, len(self.classes_), standardize_input).to(device)
        self.network_, self.radii_ = network, plan.radii
        self.smoothed_ = build_smoothed_classifier(
            network, self.preprocessor_, plan.schedule, self.precision, self.gate
        )
        result = fit_network(
            network,
            data,
            plan.schedule.levels,
            config,
            checkpoint,
            needs_validation=plan.needs_calibration,
            progress=self.progress,
        )
        issues = build_issue_frame(result.label_noise, self.classes_)
        self.history_, self.label_noise_ = result.history, estimate_noise_rate(issues)
        self.coverage_ = describe_threat_model(self.preprocessor_, data.inputs, data.labels, rng)
        if self.precision == "int8":
            self.smoothed_ = quantize_classifier(self.smoothed_, data, checkpoint.seed)
        if len(result.split.validation_indices):
            seed = int(rng.integers(2**63))
            self.smoothed_ = calibrate_schedule(
                self.smoothed_, data, result, plan.radii, self.effort, seed, self.progress
            )
        return issues


def load(path: str | Path, backbone: nn.Module | None = None, device: str | None = None) -> QStrongClassifier:
    """Load a classifier that `QStrongClassifier.save` wrote. No code from the files is executed.

    Args:
        path: The model directory.
        backbone: Required if the model has a custom backbone, and otherwise not allowed: a module with the same
            architecture. The saved weights are loaded into a copy of it.
        device: A PyTorch device. The default is a CUDA GPU if there is one, and otherwise the CPU.

    Returns:
        The fitted classifier, without `label_issues_`.

    Raises:
        InputNotFoundError: `path` does not exist.
        CorruptModelError: The files are incomplete, fail their checksum, or have a newer format version.
        UnsupportedModelError: The custom `backbone` is missing or does not match the saved one.
        InvalidParameterError: `device` is unavailable, or `backbone` is given for a model that has a built-in one.
        MissingDependencyError: The model has a pretrained backbone, and Transformers is not installed.

    Examples:
        >>> import tempfile
        >>> from sklearn.datasets import make_blobs
        >>> import qstrong
        >>> X, y = make_blobs(120, centers=[[6, 0], [0, 6]], random_state=0)
        >>> classifier = qstrong.QStrongClassifier(epochs=15, sigma=0.25, random_state=0).fit(X, y)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     classifier.save(directory)
        ...     loaded = qstrong.load(directory)
        >>> loaded.predict([[6, 0], [0, 6]]).tolist()
        [0, 1]
    """
    classifier = QStrongClassifier(device=device)
    serialization.restore_classifier(classifier, Path(path), backbone, resolve_device(device))
    return classifier
