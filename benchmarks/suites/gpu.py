"""Models in bf16 on an accelerator, against plain PyTorch with the whole model there and accelerate's CPU offload."""

import functools
import traceback

from benchmarks.decoding import tokens
from benchmarks.harness import figure, target
from benchmarks.models import llama_config
from benchmarks.on_accelerator import IS_REHEARSAL, accelerator, bus_bandwidth, check_agreement, in_turns, saved

PROMPTS, PROMPT_TOKENS = (2, 16) if IS_REHEARSAL else (4, 2048)
IMAGES, IMAGE_TOKENS, TEXT_TOKENS = (1, 16, 8) if IS_REHEARSAL else (4, 4096, 512)
TINY = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
VOCABULARY = 300 if IS_REHEARSAL else 32000


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(
        LlamaConfig(num_hidden_layers=4, vocab_size=VOCABULARY, **TINY) if IS_REHEARSAL else llama_config()
    )


def wide_llama():
    """Llama 3 8B's layers, 8 of its 32: 2B weights. The host has as few calls to make for each byte as in all 32."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = TINY if IS_REHEARSAL else {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=8, vocab_size=VOCABULARY, **sizes))


def mixture():
    """Qwen3-30B-A3B's layers, 4 of its 48: 2.6B weights, with 8 of 128 experts for each token."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    tiny = TINY | {"moe_intermediate_size": 64, "num_experts": 8, "num_experts_per_tok": 2} if IS_REHEARSAL else {}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(num_hidden_layers=4, vocab_size=VOCABULARY, **tiny))


def denoiser():
    """FLUX.1's blocks, 4 of its 19 double ones and 8 of its 38 single ones: 2.6B weights."""
    from diffusers import FluxTransformer2DModel

    tiny = {"num_attention_heads": 2, "attention_head_dim": 32, "axes_dims_rope": (8, 12, 12)} if IS_REHEARSAL else {}
    return FluxTransformer2DModel(num_layers=4, num_single_layers=8, **tiny)


def plain(folder, **options):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **options)


def with_values_of(model, folder):
    """The plain model with another's weights, as that one decodes them."""
    twin = plain(folder).to(model.device)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        theirs.copy_(ours)
    return twin


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


class NextToken:
    """One step of decoding, always after the same eight tokens."""

    def __init__(self, model, device):
        self.model, self.token, self.calls = model, tokens(1, VOCABULARY).to(device), 0
        self.cache = model(tokens(8, VOCABULARY).to(device)).past_key_values

    def __call__(self):
        logits = self.model(self.token, past_key_values=self.cache).logits
        self.cache.crop(-1)
        self.calls += 1
        return logits


def offloaded_by_accelerate(folder, budget):
    """As `from_pretrained` sets it up, and with the offloaded weights pinned, which a user has to do by hand."""
    import accelerate

    shipped = plain(folder, device_map="auto", max_memory={0: budget, "cpu": "64GB"})
    pinned = plain(folder)
    for parameter in pinned.parameters():
        parameter.data = parameter.data.pin_memory()
    return shipped, accelerate.dispatch_model(pinned, shipped.hf_device_map, skip_keys="past_key_values")


def next_token(label, folder, device, bus):
    import headrace
    from headrace.compat import accelerate as compatible

    resident = plain(folder).to(device)
    budget = weight_bytes(resident) // 2
    models = {"resident": resident, "half": headrace.load(folder, budget=budget), "fits": headrace.load(folder)}
    if not IS_REHEARSAL:  # accelerate knows only real kinds of device.
        models["accelerate"], models["pinned"] = offloaded_by_accelerate(folder, budget)
        places = models["accelerate"].hf_device_map
        models["hooks"] = compatible.dispatch_model(plain(folder), places, skip_keys="past_key_values")
    steps = {name: NextToken(model, device) for name, model in models.items()}
    for name, step in steps.items():
        check_agreement(name, step(), steps["resident"](), 0.05)
    slow = {name: steps.pop(name) for name in ("accelerate", "pinned", "hooks") if name in steps}
    copied, calls = headrace.stats(models["half"]).bytes_copied, steps["half"].calls
    ms = {name: 1e3 * each for name, each in (in_turns(steps, 5, 12) | in_turns(slow, 2, 4)).items()}
    copied = (headrace.stats(models["half"]).bytes_copied - copied) / (steps["half"].calls - calls)

    figure(f"{label}: next token at a 50% budget", f"{ms['half']:.1f} ms, with {copied / 1e6:.0f} MB copied")
    target("  of the bus's limit", 100 * copied / (ms["half"] / 1e3) / bus, at_least=85, unit="%")
    if slow:
        figure("  accelerate", f"{ms['accelerate']:.1f} ms; with its weights pinned by hand {ms['pinned']:.1f} ms")
        target("  speed against the faster", min(ms["accelerate"], ms["pinned"]) / ms["half"], at_least=2)
        figure("  the compatible hooks, with accelerate's device map", f"{ms['hooks']:.1f} ms")
    figure(f"{label}: next token when it fits", f"{ms['fits']:.1f} ms; plain PyTorch {ms['resident']:.1f} ms")
    target("  time against plain PyTorch", ms["fits"] / ms["resident"], at_most=1.1)


def narrow_formats(folder, device):
    """The 4-bit model fits its budget as it is stored, but not once it is decoded."""
    import headrace

    half_bytes = weight_bytes(plain(folder)) // 2
    models = {
        "fp8": headrace.load(folder, budget=3 * half_bytes, storage_dtype="fp8"),
        "int4": headrace.load(folder, budget=half_bytes, storage_dtype="int4"),
        "int4 half": headrace.load(folder, budget="50%", storage_dtype="int4"),
    }
    steps = {name: NextToken(model, device) for name, model in models.items()}
    for name, step in steps.items():
        check_agreement(name, step(), NextToken(with_values_of(models[name], folder), device)(), 0.05)
    ms = {name: 1e3 * each for name, each in in_turns(steps, 5, 12).items()}
    figure("1.1B Llama: next token from fp8, with room to keep it widened", f"{ms['fp8']:.1f} ms")
    figure("  from 4 bits, decoded for each product", f"{ms['int4']:.1f} ms; at a 50% budget {ms['int4 half']:.1f} ms")


def against_resident(label, call, model, resident, bus):
    import headrace

    check_agreement(label, call(model), call(resident), 0.05)
    seconds = in_turns({"ours": lambda: call(model), "resident": lambda: call(resident)}, 2, 4)
    before = headrace.stats(model).bytes_copied
    call(model)
    figure(label, f"{seconds['ours'] * 1e3:.1f} ms; resident {seconds['resident'] * 1e3:.1f} ms")
    figure(
        "  its copies alone, at the bus's limit", f"{(headrace.stats(model).bytes_copied - before) / bus * 1e3:.1f} ms"
    )
    target("  time against resident", seconds["ours"] / seconds["resident"], at_most=1.1)


def long_prompt(label, folder, device, bus):
    import headrace

    prompt = tokens(PROMPTS * PROMPT_TOKENS, VOCABULARY).view(PROMPTS, -1).to(device)
    against_resident(
        f"{label}: {PROMPTS} prompts of {PROMPT_TOKENS} tokens at a 25% budget",
        lambda model: model(prompt, use_cache=False, logits_to_keep=1).logits,
        headrace.load(folder, budget="25%"),
        plain(folder).to(device),
        bus,
    )


def diffusion_step(device, bus):
    import torch
    from diffusers import FluxTransformer2DModel

    import headrace

    folder = saved("flux", denoiser, device)
    resident = FluxTransformer2DModel.from_pretrained(folder, torch_dtype=torch.bfloat16).to(device)
    model = headrace.load(folder, budget="25%")
    shapes = {"hidden_states": (IMAGE_TOKENS, 64), "encoder_hidden_states": (TEXT_TOKENS, 4096)}
    shapes |= {"pooled_projections": (768,), "timestep": ()}
    ids = {"img_ids": torch.rand(IMAGE_TOKENS, 3).to(device), "txt_ids": torch.zeros(TEXT_TOKENS, 3).to(device)}
    for images in sorted({IMAGES, 1}, reverse=True):
        inputs = {name: torch.rand(images, *shape).to(device, torch.bfloat16) for name, shape in shapes.items()} | ids
        label = f"2.6B FLUX: a step for {images} of 1024 x 1024 at a 25% budget"
        against_resident(label, lambda each, inputs=inputs: each(**inputs).sample, model, resident, bus)


def experts(device):
    import torch

    import headrace

    folder, count = saved("mixture", mixture, device), 2 if IS_REHEARSAL else 32
    resident = plain(folder).to(device)
    models = {"resident": resident, "fits": headrace.load(folder), "half": headrace.load(folder, budget="50%")}
    prompt = tokens(8, VOCABULARY).to(device)
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    options |= {"attention_mask": torch.ones_like(prompt), "output_logits": True, "return_dict_in_generate": True}
    actions = {name: functools.partial(model.generate, prompt, **options) for name, model in models.items()}
    for name, action in actions.items():
        check_agreement(name, action().logits[0], actions["resident"]().logits[0], 0.2)
    ms = {name: 1e3 * each / count for name, each in in_turns(actions, 3, 1).items()}
    figure("2.6B mixture of experts: a token of generate at a 50% budget", f"{ms['half']:.1f} ms")
    figure("  when it fits", f"{ms['fits']:.1f} ms; plain PyTorch {ms['resident']:.1f} ms")
    target("  time against plain PyTorch", ms["fits"] / ms["resident"], at_most=1.1)


def run():
    import torch
    import transformers

    if (device := accelerator()) is None:
        return
    transformers.logging.disable_progress_bar()
    bus = bus_bandwidth(device)
    figure("Host-to-device bandwidth", f"{bus / 1e9:.1f} GB/s")
    llamas = {"1.1B Llama": saved("llama", llama, device), "2B wide Llama": saved("wide-llama", wide_llama, device)}
    parts = [(part, *each, device, bus) for part in (next_token, long_prompt) for each in llamas.items()]
    parts += [(narrow_formats, llamas["1.1B Llama"], device), (diffusion_step, device, bus), (experts, device)]
    failed = []
    for part, *arguments in parts:
        try:
            with torch.no_grad():
                part(*arguments)
        except Exception:  # Time on such a machine is often short, so the other parts still run.
            traceback.print_exc()
            failed.append(part.__name__)
    if failed:
        raise RuntimeError(f"These parts failed, as shown above: {', '.join(failed)}.")
