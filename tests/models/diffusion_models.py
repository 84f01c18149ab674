"""Small, untrained Diffusers models for 3 × 8 × 8 images."""

import diffusers

UNET_CONFIG = {
    "sample_size": 8,
    "block_out_channels": (4, 8),
    "down_block_types": ("DownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "attention_head_dim": 4,
}


def build_pipeline(scheduler=None, **unet_options):
    unet = diffusers.UNet2DModel(**UNET_CONFIG | unet_options)
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler() if scheduler is None else scheduler)
