"""Time a training step without clipping, with QuantileClipper, and with Opacus in its hooks and ghost modes.

python -m benchmarks.clipping [NETWORK ...] [--batch 16 128 1024] [--bfloat16] [--contiguous] [--device cuda]

GPT-2 is timed only on request, as `gpt2` or `gpt2-lora`. `--cpu-time` is for one thread on a machine with other load.
"""

import argparse
import copy
import gc
import itertools
import os
import statistics
import time
import warnings

import torch
import torch.nn.functional as F
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from opacus.validators import ModuleValidator
from torch import nn
lazy import peft
lazy import transformers

from benchmarks.networks import build_network
from benchmarks.timing import add_device_argument, describe_hardware, get_synchronized_time
from qstrong.clipping import QuantileClipper

NETWORKS = ["mlp", "conv4", "resnet18", "transformer"]
MAX_OPACUS_BYTES = 8e9  # Opacus is skipped if its materialized grad samples would exceed this size.


class Transformer(nn.Module):
    """Two encoder layers of width 128 on 32 tokens, from layers that Opacus supports unmodified."""

    vocabulary_size, sequence_length, width, head_count = 1000, 32, 128, 4

    def __init__(self):
        super().__init__()
        width = self.width
        self.token, self.position = nn.Embedding(self.vocabulary_size, width), nn.Embedding(self.sequence_length, width)
        self.blocks = nn.ModuleList(
            nn.ModuleList(
                [
                    nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)),
                    nn.Linear(width, width),
                    nn.Sequential(
                        nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
                    ),
                ]
            )
            for _ in range(2)
        )
        self.head = nn.Linear(width, 10)

    def forward(self, tokens):
        x = self.token(tokens) + self.position(
            torch.arange(self.sequence_length, device=tokens.device).repeat(len(tokens), 1)
        )
        for qkv_projection, output_projection, feed_forward in self.blocks:
            query, key, value = qkv_projection(x).unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
            x = x + output_projection(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
            x = x + feed_forward(x)
        return self.head(x.mean(1))


class GPT2(nn.Module):
    """GPT-2 with 124 million random weights and tied embeddings, or with rank-8 LoRA adapters on its attention."""

    vocabulary_size, sequence_length = 50257, 128

    def __init__(self, use_lora, for_opacus):
        """Opacus needs `nn.Linear` layers and one row of positions per sample for its fast grad samplers."""
        super().__init__()
        model, self.for_opacus = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)), for_opacus
        for name, layer in list(model.named_modules()):
            if for_opacus and isinstance(layer, transformers.Conv1D):
                model.set_submodule(name, linear := nn.Linear(*layer.weight.shape))
                linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
        if use_lora:
            model = peft.get_peft_model(
                model, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=not for_opacus)
            )
        self.model = model

    def forward(self, tokens):
        positions = torch.arange(self.sequence_length, device=tokens.device).repeat(len(tokens), 1)
        return self.model(tokens, position_ids=positions if self.for_opacus else None).logits


class SampleLoss(nn.CrossEntropyLoss):
    """Cross-entropy, averaged over each sample's tokens if there are several."""

    def forward(self, logits, y):
        if y.ndim == 1:
            return super().forward(logits, y)
        losses = super().forward(logits.flatten(0, 1), y.flatten())
        return losses.view_as(y).mean(1) if self.reduction == "none" else losses


# Each `prepare_*` function returns the model, a function of logits and labels that sets `.grad`, and the optimizer.


def prepare_unclipped(model, optimizer, batch_size):
    criterion = SampleLoss()
    return model, lambda logits, y: criterion(logits, y).backward(), optimizer


def prepare_qstrong(model, optimizer, batch_size):
    clipper, criterion = QuantileClipper(model, quantile=0.9), SampleLoss(reduction="none")
    return model, lambda logits, y: clipper.backward(criterion(logits, y)), optimizer


def prepare_opacus_hooks(model, optimizer, batch_size):
    optimizer = DPOptimizer(optimizer, noise_multiplier=0, max_grad_norm=1, expected_batch_size=batch_size)
    return prepare_unclipped(GradSampleModule(model), optimizer, batch_size)


def prepare_opacus_ghost(model, optimizer, batch_size):
    model = GradSampleModuleFastGradientClipping(model, max_grad_norm=1, use_ghost_clipping=True)
    optimizer = DPOptimizerFastGradientClipping(
        optimizer, noise_multiplier=0, max_grad_norm=1, expected_batch_size=batch_size
    )
    criterion = DPLossFastGradientClipping(model, optimizer, SampleLoss())
    return model, lambda logits, y: criterion(logits, y).backward(), optimizer


METHODS = {
    "unclipped": prepare_unclipped,
    "qstrong": prepare_qstrong,
    "opacus_hooks": prepare_opacus_hooks,
    "opacus_ghost": prepare_opacus_ghost,
}


def build_step(prepare_method, model, x, y, bfloat16):
    model = copy.deepcopy(model)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model, backward, optimizer = prepare_method(model, torch.optim.SGD(parameters, lr=1e-4, momentum=0.9), len(y))

    def run_step():
        with torch.autocast(x.device.type, torch.bfloat16, enabled=bfloat16):
            logits = model(x)
        backward(logits.float(), y)
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def measure_peak_bytes(step, device):
    """Return the peak size of the PyTorch allocations made by one call of `step`."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        step()
        return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def measure_median_seconds(steps, min_seconds, get_time):
    """Return the median time per step of each method.

    The methods are interleaved, so that all run under the same load. Each runs for at least 0.1 s per round.
    """
    times = {name: [] for name in steps}
    deadline = time.perf_counter() + min_seconds
    round_count = 0
    while round_count < 2 or time.perf_counter() < deadline:
        round_count += 1
        for name, step in steps.items():
            start, round_end, step_count = get_time(), time.perf_counter() + 0.1, 0
            while time.perf_counter() < round_end:
                step()
                step_count += 1
            times[name].append((get_time() - start) / step_count)
    return {name: statistics.median(durations) for name, durations in times.items()}


def print_comparison_row(label, models, x, y, options):
    """Time each method that is a key of `models` on its model."""
    steps = {name: build_step(METHODS[name], model, x, y, options.bfloat16) for name, model in models.items()}
    for step in steps.values():
        step()
    times = measure_median_seconds(
        steps, options.seconds, time.process_time if options.cpu_time else get_synchronized_time
    )
    opacus_times = [seconds for name, seconds in times.items() if name.startswith("opacus")]
    cells = [
        label,
        len(x),
        *(f"{times[name] * 1e3:,.2f}" if name in times else "" for name in METHODS),
        f"{times['qstrong'] / times['unclipped']:.2f}",
        f"{min(opacus_times) / times['qstrong']:.1f}" if opacus_times else "",
    ]
    if options.memory:
        parameters = list(models["unclipped"].parameters())  # Each trainable one also has a momentum buffer.
        persistent_bytes = x.nbytes + sum(parameter.nbytes * (1 + parameter.requires_grad) for parameter in parameters)
        unclipped_bytes, clipped_bytes = (
            measure_peak_bytes(steps[name], x.device) + persistent_bytes for name in ["unclipped", "qstrong"]
        )
        cells += [f"{unclipped_bytes / 1e6:,.1f}", f"{clipped_bytes / unclipped_bytes:.2f}"]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def benchmark_gpt2(name, batch_size, options):
    use_lora = name == "gpt2-lora"
    models = dict.fromkeys(["unclipped", "qstrong"], GPT2(use_lora, for_opacus=False).to(options.device))
    if not options.no_opacus:
        baselines = (
            ["opacus_hooks", "opacus_ghost"] if use_lora else ["opacus_hooks"]
        )  # Ghost mode refuses tied weights.
        models |= dict.fromkeys(baselines, GPT2(use_lora, for_opacus=True).to(options.device))
    tokens = torch.randint(GPT2.vocabulary_size, (batch_size, GPT2.sequence_length + 1), device=options.device)
    print_comparison_row(name, models, tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous(), options)


def benchmark_network(name, batch_size, options):
    if name == "transformer":
        model, x = Transformer(), torch.randint(Transformer.vocabulary_size, (batch_size, Transformer.sequence_length))
    else:
        model, shape = build_network(name)
        x = torch.randn(batch_size, *shape)
    memory_format = torch.channels_last if x.ndim == 4 and not options.contiguous else torch.contiguous_format
    model, x = model.to(options.device), x.to(options.device, memory_format=memory_format)
    y = torch.randint(10, (batch_size,), device=options.device)
    fits_in_memory = batch_size * sum(parameter.nbytes for parameter in model.parameters()) < MAX_OPACUS_BYTES
    baselines = ["opacus_hooks", "opacus_ghost"] if fits_in_memory and not options.no_opacus else []
    if not ModuleValidator.is_valid(model):
        models = dict.fromkeys(["unclipped", "qstrong"], model.to(memory_format=memory_format))
        print_comparison_row(f"{name}, BatchNorm", models, x, y, options)
        if not baselines:
            return
        name, model = f"{name}, GroupNorm", ModuleValidator.fix(model)
    models = dict.fromkeys(["unclipped", "qstrong", *baselines], model.to(memory_format=memory_format))
    print_comparison_row(name, models, x, y, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    parser.add_argument("--batch", nargs="+", type=int, default=[16, 128, 1024])
    parser.add_argument("--seconds", type=float, default=4, help="minimum measurement time per table row")
    parser.add_argument("--bfloat16", action="store_true", help="autocast the forward pass")
    parser.add_argument(
        "--contiguous", action="store_true", help="use the contiguous memory format instead of channels_last"
    )
    parser.add_argument("--no-opacus", action="store_true", help="skip the Opacus baselines")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time instead of wall-clock time")
    parser.add_argument("--memory", action="store_true", help="also measure the peak memory")
    add_device_argument(parser)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Full backward hook is firing|grad and param do not obey")  # Both from Opacus.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Silences the profiler.
    print(describe_hardware(options.device), end="\n\n")
    headings = ["network", "batch", "unclipped, ms", "qstrong, ms", "Opacus hooks, ms", "Opacus ghost, ms"]
    headings += ["qstrong ÷ unclipped", "Opacus ÷ qstrong", *["unclipped, MB", "memory ÷ unclipped"] * options.memory]
    print("|", " | ".join(headings), "|")
    print("| --- " * len(headings) + "|")
    for name, batch_size in itertools.product(options.networks, options.batch):
        torch.manual_seed(0)
        (benchmark_gpt2 if name.startswith("gpt2") else benchmark_network)(name, batch_size, options)


if __name__ == "__main__":
    main()
