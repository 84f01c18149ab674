"""`certify_hamiltonian`, against the exported matrices, closed forms and gradient attacks."""

import copy
import pickle

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, make_blobs
from sklearn.exceptions import NotFittedError
from torch import nn

import qstrong
from benchmarks.base_classifiers import build_untrained_classifier, train_base_classifier
from benchmarks.hamiltonian_attacks import (
    attack_hamiltonians,
    attack_operators,
    compute_stacked_norms,
    read_exported_matrices,
)
from qstrong.exceptions import InvalidDataError, InvalidParameterError
from qstrong.models import Architecture, QStrongNetwork
from qstrong.quantum import pack_hermitian, unpack_hermitian

PERTURBATIONS = ("hamiltonian", "operators")
PAULI_X, PAULI_Z = torch.tensor([[0.0, 1], [1, 0]]), torch.tensor([[1.0, 0], [0, -1]])


@pytest.fixture(scope="module")
def trained_classifiers():
    """A classifier and 16 of its inputs, for a default fit, for 77 classes (K = 10) and for a float32 network."""
    x, y = make_blobs(200, 4, centers=3, cluster_std=3, random_state=0)
    classifiers = {"fitted": (qstrong.QStrongClassifier(epochs=10, sigma=0.25, random_state=0).fit(x, y), x[:16])}
    torch.manual_seed(0)
    x, y = make_blobs(770, 8, centers=77, random_state=0)
    classifiers["77 classes"] = train_base_classifier(x, y, step_count=60, backbone="mlp"), x[:16]
    digits = load_digits()
    x = digits.images / 16
    classifiers["float32"] = train_base_classifier(x, digits.target, step_count=60, batch_size=32), x[:16]
    for name, energy_scale in (("77 classes", 7.3), ("float32", 0.2)):
        classifiers[name][0].network_.head.energy_scale.fill_(energy_scale)
    return classifiers


@pytest.fixture(params=["fitted", "77 classes", "float32"])
def classifier_and_inputs(request, trained_classifiers):
    return copy.deepcopy(trained_classifiers[request.param])


class ConstantBackbone(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.register_buffer("features", torch.tensor(features))

    def forward(self, x):
        return self.features.expand(len(x), -1)


def build_constant_classifier(operators, features, observables, biases=0.0, backbone="mlp"):
    """Return a classifier of one column with constant `features`. It predicts in float32 if `backbone` is "custom"."""
    classifier = build_untrained_classifier(np.arange(20.0)[:, None], len(observables))
    dimension = len(observables[0])
    architecture = Architecture(backbone, (1,), len(observables), len(operators), dimension)
    network = classifier.network_ = QStrongNetwork(architecture, nn.Identity() if backbone == "custom" else None).eval()
    network.backbone = ConstantBackbone(features)
    network.head.hamiltonian.operators.data = torch.stack(operators)
    network.head.measurement.weight.data = torch.stack(observables).flatten(1) / dimension
    network.head.measurement.bias.data[:] = torch.tensor(biases)
    return classifier


def certify_constant_row(classifier):
    return [classifier.certify_hamiltonian([[0.0]], perturbation=name).item() for name in PERTURBATIONS]


def compute_reference_radii(hamiltonians, observables):
    """Return the classes and the radii, from dense eigendecompositions of every matrix and with no pruning."""
    classes, radii = [], []
    for hamiltonian in hamiltonians.numpy():
        energies, states = np.linalg.eigh(hamiltonian)
        logits = (observables.numpy() @ states[:, 0] @ states[:, 0].conj()).real
        classes.append(logits.argmax())
        differences = np.delete((observables[classes[-1]] - observables).numpy(), classes[-1], axis=0)
        ratios = np.delete(logits.max() - logits, classes[-1]) / np.ptp(np.linalg.eigvalsh(differences), axis=1)
        angle = min(np.pi / 4, np.arcsin(min(1, ratios.min())))
        radii.append((energies[1] - energies[0]) * np.sin(2 * angle) / 2)
    return classes, np.array(radii)


def compute_float64_features(classifier, x):
    """Return a float64 copy of the head, and the features of `x`."""
    network = copy.deepcopy(classifier.network_).double().requires_grad_(False)
    return network.head, network.compute_features(torch.tensor(classifier.encode_inputs(x)).double())


def test_radii_match_the_formula_on_the_exported_matrices(classifier_and_inputs):
    classifier, x = classifier_and_inputs
    hamiltonians, observables = read_exported_matrices(classifier.export_qiskit(x))
    expected_classes, expected_radii = compute_reference_radii(hamiltonians, observables)
    radii = classifier.certify_hamiltonian(x)
    assert radii.dtype == np.float64
    assert classifier.predict(x).tolist() == expected_classes
    assert (radii > 0).all() and (radii < expected_radii).all()
    tolerance = 1e-10 if classifier.network_.architecture.is_fully_connected else 1e-3
    np.testing.assert_allclose(radii, expected_radii, rtol=0, atol=tolerance * classifier.gap(x).max())


@pytest.mark.parametrize("offset", [-3, 3])
def test_padding_for_77_classes_preserves_the_gap_and_bounds_errors_in_the_new_states(offset):
    """Shifting the observables changes no margin, but changes each logit of the new states relative to the others."""
    x = np.random.default_rng(0).normal(size=(20, 3))
    classifier = build_untrained_classifier(x, 77)
    head = classifier.network_.head
    assert head.dimension == 10
    head.measurement.weight.data[0] += offset * torch.eye(10).flatten()
    head.measurement.bias.data[0] += 5 - 10 * offset
    hamiltonians, observables = read_exported_matrices(classifier.export_qiskit(x[:4]))
    assert hamiltonians.shape == (4, 16, 16)
    np.testing.assert_allclose(torch.linalg.eigvalsh(hamiltonians).diff()[:, 0], classifier.gap(x[:4]))
    radii = classifier.certify_hamiltonian(x[:4])
    np.testing.assert_allclose(radii, compute_reference_radii(hamiltonians, observables)[1])
    assert (radii < compute_reference_radii(hamiltonians[:, :10, :10], observables[:, :10, :10])[1]).all()


# The bound is looser for the two networks that are trained briefly, with cross-entropy alone.
@pytest.mark.parametrize(("name", "multiplier"), [("fitted", 1.5), ("77 classes", 2), ("float32", 3)])
def test_attacks_fail_at_the_radius_and_succeed_outside_it(trained_classifiers, name, multiplier):
    classifier, x = trained_classifiers[name]
    matrices, radii = read_exported_matrices(classifier.export_qiskit(x)), classifier.certify_hamiltonian(x)
    assert not attack_hamiltonians(*matrices, radii, target_count=2).any()
    assert attack_hamiltonians(*matrices, multiplier * radii, target_count=2).mean() > 0.5


def test_operator_attacks_fail_at_the_operator_radius_and_succeed_outside_it(classifier_and_inputs):
    classifier, x = classifier_and_inputs
    radii = classifier.certify_hamiltonian(x[:6], perturbation="operators")
    head, features = compute_float64_features(classifier, x[:6])
    assert not attack_operators(head, features, radii, target_count=1).any()
    assert attack_operators(head, features, 3 * radii, target_count=1).mean() > 0.5


def test_worst_case_operator_error_attains_the_hamiltonian_radius(classifier_and_inputs):
    """δAₖ proportional to Aₖ − aₖI makes every inequality of the derivation an equality."""
    classifier, x = classifier_and_inputs
    radius, operator_radius = (classifier.certify_hamiltonian(x[:1], perturbation=name) for name in PERTURBATIONS)
    head, features = compute_float64_features(classifier, x[:1])
    errors = unpack_hermitian(head.hamiltonian.operators) - features[0, :, None, None] * torch.eye(head.dimension)
    errors *= operator_radius.item() / compute_stacked_norms(errors[None])
    hamiltonian = head.compute_hamiltonians(features)
    head.hamiltonian.operators += pack_hermitian(errors)
    hamiltonian_error = unpack_hermitian(head.compute_hamiltonians(features) - hamiltonian)
    np.testing.assert_allclose(torch.linalg.matrix_norm(hamiltonian_error, 2), radius, rtol=1e-5)


@pytest.mark.parametrize("margin", [0.01, 0.5, 1])
def test_qubit_radius_is_below_the_true_radius_and_tight_for_small_margins(margin):
    """H = −Z has Δ = 2. The smallest error that turns its Bloch vector to the decision boundary has norm `margin`."""
    observable = margin * PAULI_Z + np.sqrt(1 - margin**2) * PAULI_X
    radius, _ = certify_constant_row(build_constant_classifier([PAULI_Z], [1.0], [observable, 0 * observable]))
    assert margin * (1 - margin**2 / 7) < radius < margin


def test_radius_is_half_the_gap_if_the_bias_decides():
    classifier = build_constant_classifier([PAULI_Z], [1.0], [PAULI_X, PAULI_X], biases=[0.0, 1.0])
    assert certify_constant_row(classifier)[0] == pytest.approx(1)


@pytest.mark.parametrize("backbone", ["mlp", "custom"])
@pytest.mark.parametrize(
    ("features", "observables"),
    [
        pytest.param([1.0], [PAULI_X, -PAULI_X], id="tie"),
        pytest.param([1.0], [PAULI_Z, PAULI_Z], id="equal observables"),
        pytest.param([0.0], [torch.eye(2), -torch.eye(2)], id="degenerate"),
        pytest.param([np.nan], [PAULI_Z, -PAULI_Z], id="NaN feature"),
        pytest.param([np.inf], [PAULI_Z, -PAULI_Z], id="infinite feature"),
        pytest.param([1.0], [PAULI_Z, np.nan * PAULI_Z], id="NaN observable"),
    ],
)
def test_uncertifiable_row_has_radius_0(features, observables, backbone):
    classifier = build_constant_classifier([PAULI_Z], features, observables, backbone=backbone)
    assert certify_constant_row(classifier) == [0, 0]


def test_degenerate_gap_with_rounding_error_has_radius_0():
    """Two copies of a matrix have a doubly degenerate spectrum, whose computed gap is rounding error."""
    operators = [torch.kron(torch.randn(4, 4), torch.eye(2)) for _ in range(3)]
    observables = [torch.eye(8), -torch.eye(8)]
    classifiers = [build_constant_classifier(operators, torch.randn(3).tolist(), observables) for _ in range(12)]
    assert any(classifier.gap([[0.0]]) > 0 for classifier in classifiers)
    assert not np.any([certify_constant_row(classifier) for classifier in classifiers])


def test_float32_overflow_has_radius_0():
    arguments = [PAULI_Z], [1e30], [PAULI_Z, -PAULI_Z]
    assert min(certify_constant_row(build_constant_classifier(*arguments))) > 0
    assert certify_constant_row(build_constant_classifier(*arguments, backbone="custom")) == [0, 0]


def test_row_has_radius_0_if_predict_differs_from_float64(trained_classifiers):
    classifier, x = copy.deepcopy(trained_classifiers["float32"])
    original_classes = classifier.predict(x)

    def change_float32_logits(module, inputs, logits):
        if logits.dtype == torch.float32:
            logits[::2] = logits[::2].roll(1, dims=1)

    classifier.network_.head.measurement.register_forward_hook(change_float32_logits)
    is_unchanged = classifier.predict(x) == original_classes
    assert is_unchanged.sum() == len(x) // 2
    np.testing.assert_array_equal(classifier.certify_hamiltonian(x) > 0, is_unchanged)


def test_float32_network_has_the_same_radii_with_either_float64_eigensolver(trained_classifiers, monkeypatch):
    classifier, x = trained_classifiers["float32"]
    expected = classifier.certify_hamiltonian(x)
    monkeypatch.setattr("qstrong.estimators.hamiltonian._MIN_ROW_COUNT_OF_BATCHED_SOLVER", 1)
    np.testing.assert_allclose(classifier.certify_hamiltonian(x), expected, rtol=1e-10)


def test_radii_follow_changes_to_the_head(trained_classifiers):
    classifier, x = copy.deepcopy(trained_classifiers["77 classes"])
    radii, head = classifier.certify_hamiltonian(x), classifier.network_.head
    head.energy_scale *= 4
    np.testing.assert_allclose(classifier.certify_hamiltonian(x), 4 * radii)
    # A write through `data` does not increment the tensor's version counter.
    head.measurement.weight.data += 0.05 * torch.randn_like(head.measurement.weight)
    _, expected = compute_reference_radii(*read_exported_matrices(copy.deepcopy(classifier).export_qiskit(x)))
    np.testing.assert_allclose(classifier.certify_hamiltonian(x), expected)


def test_radii_do_not_depend_on_chunks_earlier_calls_or_inference_mode(trained_classifiers, monkeypatch):
    classifier, x = copy.deepcopy(trained_classifiers["77 classes"])
    expected = copy.deepcopy(classifier).certify_hamiltonian(x)
    with torch.inference_mode():
        classifier.certify_hamiltonian(x[:1])
    monkeypatch.setattr("qstrong.estimators.hamiltonian._ROWS_PER_CHUNK", 5)
    np.testing.assert_allclose(classifier.certify_hamiltonian(x[::-1]), expected[::-1])


def test_certifying_leaves_the_classifier_unchanged_and_loading_preserves_radii(trained_classifiers, tmp_path):
    classifier, x = copy.deepcopy(trained_classifiers["fitted"])
    pickle_size, radii = len(pickle.dumps(classifier)), classifier.certify_hamiltonian(x)
    assert len(pickle.dumps(classifier)) == pytest.approx(pickle_size, abs=100)
    classifier.save(tmp_path / "model")
    np.testing.assert_array_equal(qstrong.load(tmp_path / "model").certify_hamiltonian(x), radii)


def test_invalid_arguments_are_rejected(trained_classifiers):
    classifier, x = trained_classifiers["fitted"]
    with pytest.raises(InvalidParameterError, match="perturbation must be one of 'hamiltonian', 'operators'"):
        classifier.certify_hamiltonian(x, perturbation="inputs")
    with pytest.raises(InvalidDataError):
        classifier.certify_hamiltonian(x[:, :2])
    with pytest.raises(NotFittedError):
        qstrong.QStrongClassifier().certify_hamiltonian(x)
