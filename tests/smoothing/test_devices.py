"""Certification, evaluation and inference on an accelerator without float64, and seeding of each device."""

import subprocess
import sys
from pathlib import Path

import torch

from qstrong.utils.devices import use_seed


def test_results_on_a_device_without_float64_equal_those_on_the_cpu():
    command = [sys.executable, "-m", "tests.smoothing.run_on_simulated_device"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_seeding_repeats_and_restores_every_generator(device):
    def get_states():
        return [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]

    expected_states, samples = get_states(), []
    for seed in (1, 1, 2):
        with use_seed(seed, torch.zeros(1, device=device).device):
            samples.append(torch.rand(4, device=device).tolist())
    assert samples[0] == samples[1] != samples[2]
    torch.testing.assert_close(get_states(), expected_states)
