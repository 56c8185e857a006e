"""Random-weight VAEs that halve an image's sides."""

import diffusers


def vae_options():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return {"block_out_channels": (8, 8), "norm_num_groups": 4, **blocks}


def vae(**options):
    return diffusers.AutoencoderKL(**vae_options(), **options)


def shifted_vae():
    return vae(scaling_factor=1.5, shift_factor=0.3, use_quant_conv=False, use_post_quant_conv=False)
