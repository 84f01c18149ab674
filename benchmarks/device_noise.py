"""The sampling time on a modeled quantum device, relative to the noiseless head, for an untrained Conv-4.

python -m benchmarks.device_noise
"""

import functools

import torch

from benchmarks.interleaving import measure_interleaved
from benchmarks.timing import describe_hardware
from qstrong import DeviceNoise, Smoothed
from qstrong.estimators.inference import replace_device_noise
from qstrong.models import QStrongNetwork

SAMPLE_COUNT = 8_000
DEVICES = {"noiseless": None} | {f"{shots} shots": DeviceNoise(0.01, 0.01, 0.02, shots) for shots in (10, 100, 1_000)}


def main():
    print(describe_hardware())
    for shape in ((1, 28, 28), (1, 8, 8)):
        smoothed, x = Smoothed(QStrongNetwork.from_backbone("conv4", shape, 10).eval(), 0.5), torch.rand(1, *shape)
        jobs = {}
        for name, noise in DEVICES.items():
            call = functools.partial(
                replace_device_noise(smoothed, noise).certify, x, SAMPLE_COUNT, seed=0, progress=False
            )
            jobs[name] = call, int(call().samples[0])
        seconds = measure_interleaved(jobs, 3)
        print(shape, ", ".join(f"{name} {value / seconds['noiseless']:.2f}×" for name, value in seconds.items()))


if __name__ == "__main__":
    main()
