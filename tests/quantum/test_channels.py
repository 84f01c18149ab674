import functools

import numpy as np
import pytest
import torch

from qstrong.quantum import channels, compute_density_matrix, unpack_hermitian
from qstrong.quantum.padding import pad_observables, pad_states

PAULIS = {
    "I": torch.eye(2) + 0j,
    "X": torch.tensor([[0, 1], [1, 0]]) + 0j,
    "Y": torch.tensor([[0, -1j], [1j, 0]]),
    "Z": torch.tensor([[1, 0], [0, -1]]) + 0j,
}


def sample_pure_states(batch_size, dimension):
    return unpack_hermitian(
        compute_density_matrix(torch.nn.functional.normalize(torch.randn(batch_size, dimension, dtype=torch.complex64)))
    )


def apply_kraus_operators(states, weights):
    for qubit in range(3):
        factors = {name: [PAULIS[name if index == qubit else "I"] for index in range(3)] for name in weights}
        gates = {name: functools.reduce(torch.kron, matrices) for name, matrices in factors.items()}
        states = sum(weight * gates[name] @ states @ gates[name] for name, weight in weights.items())
    return states


def test_channels_match_kraus_operators():
    states = sample_pure_states(4, 8)
    depolarized = apply_kraus_operators(states, {"I": 0.7, "X": 0.1, "Y": 0.1, "Z": 0.1})
    torch.testing.assert_close(channels.apply_depolarizing_channel(states, 0.3), depolarized)
    torch.testing.assert_close(
        channels.apply_dephasing_channel(states, 0.3), apply_kraus_operators(states, {"I": 0.7, "Z": 0.3})
    )
    torch.testing.assert_close(
        channels.apply_depolarizing_channel(states, 0.75), (torch.eye(8) / 8 + 0j).expand(4, 8, 8)
    )


@pytest.mark.parametrize("dimension", [8, 11])
def test_measurement_matches_expectation_and_shot_variance(dimension):
    states, observables = sample_pure_states(3, dimension), unpack_hermitian(torch.randn(2, dimension, dimension))
    padded_observables = pad_observables(observables, torch.zeros(2))
    eigenvalues, probabilities = channels.measure_observables(pad_states(states), padded_observables)
    mean = torch.einsum("bij,cji->bc", states, observables).real
    torch.testing.assert_close((eigenvalues * probabilities).sum(2), mean, rtol=1e-4, atol=1e-4)
    frequencies = channels.sample_frequencies(probabilities.expand(4_000, -1, -1, -1), 10, np.random.default_rng(0))
    variance = torch.einsum("bij,cji->bc", states, observables @ observables).real - mean**2
    torch.testing.assert_close((frequencies * eigenvalues).sum(3).var(0), variance / 10, rtol=0.1, atol=0)


def test_readout_error_flips_bits_independently():
    state, observable = torch.zeros(1, 4, 4, dtype=torch.complex64), torch.diag(torch.arange(4.0))[None] + 0j
    state[0, 1, 1] = 1
    probabilities = channels.measure_observables(state, observable, readout_error=0.1)[1]
    torch.testing.assert_close(probabilities[0, 0], torch.tensor([0.09, 0.81, 0.01, 0.09]))
