"""A small Stable Diffusion with random weights: as a folder, and as one file under the names of its original code."""

import re
import string

import diffusers
import safetensors.torch
import torch
import transformers


def stable_diffusion():
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=32,
    )
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    vae = diffusers.AutoencoderKL(block_out_channels=(32, 32), **blocks)
    words = ["<|startoftext|>", "<|endoftext|>", *(a + end for a in string.ascii_lowercase for end in ("", "</w>"))]
    tokenizer = transformers.CLIPTokenizer({word: n for n, word in enumerate(words)}, [], model_max_length=16)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = transformers.CLIPTextConfig(vocab_size=len(words), bos_token_id=0, eos_token_id=1, **sizes)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    encoder = transformers.CLIPTextModel(text).eval()
    return diffusers.StableDiffusionPipeline(vae, encoder, tokenizer, unet, scheduler, None, None, None, False)


def image_of(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(1)
    return pipeline("a mill", num_inference_steps=2, generator=generator, output_type="pt").images.cpu()


def _renamed(name, rules):
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def _unet_name(name):
    if ".resnets." in name:
        inside = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
        name = _renamed(name, (inside | {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}).items())
    rules = [
        (r"time_embedding\.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
        ("^conv_in", "input_blocks.0.0"),
        ("^conv_norm_out", "out.0"),
        ("^conv_out", "out.2"),
        (r"down_blocks\.(\d)\.(res|att)\w+\.0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{int(m[2] == 'att')}"),
        (r"down_blocks\.0\.downsamplers\.0\.conv", "input_blocks.2.0.op"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
        (r"mid_block\.attentions\.0", "middle_block.1"),
        (
            r"up_blocks\.(\d)\.(res|att)\w+\.(\d)",
            lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2] == 'att')}",
        ),
        (r"up_blocks\.0\.upsamplers\.0", "output_blocks.1.1"),
    ]
    return _renamed(name, rules)


def _vae_name(name):
    rules = [
        ("conv_norm_out", "norm_out"),
        ("conv_shortcut", "nin_shortcut"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        ("group_norm", "norm"),
        (r"to_out\.0", "proj_out"),
        ("to_([qkv])", r"\1"),
        (r"down_blocks\.(\d)", r"down.\1"),
        (r"up_blocks\.(\d)", lambda m: f"up.{1 - int(m[1])}"),
        ("resnets", "block"),
        (r"(down|up)samplers\.0", r"\1sample"),
    ]
    return _renamed(name, rules)


def save_as_one_file(pipeline, path):
    tensors = {f"model.diffusion_model.{_unet_name(name)}": x for name, x in pipeline.unet.state_dict().items()}
    for name, values in pipeline.vae.state_dict().items():
        is_projection = "attentions" in name and values.dim() == 2  # The original code has convolutions there.
        tensors[f"first_stage_model.{_vae_name(name)}"] = values[:, :, None, None] if is_projection else values
    for name, values in pipeline.text_encoder.state_dict().items():
        tensors[f"cond_stage_model.transformer.text_model.{name.removeprefix('text_model.')}"] = values
    safetensors.torch.save_file(tensors, path)
    return path
