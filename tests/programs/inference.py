"""transformers' pipeline, sentence-transformers and a diffusers pipeline."""

import json
import sys
from pathlib import Path

import torch

source, out, cases = Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])


def text():
    import transformers

    generate = transformers.pipeline("text-generation", model=str(source / "llama"))
    return generate.model, generate("w7 w9", max_new_tokens=6, do_sample=False)[0]["generated_text"]


def by_name_alone():
    import transformers

    classify = transformers.pipeline(model="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    return classify.model, torch.tensor(classify("A fine mill.")[0]["score"])


def sentences():
    import sentence_transformers

    sentence_transformers.SentenceTransformer(str(source / "bert")).save(str(out / "encoder"))
    model = sentence_transformers.SentenceTransformer(str(out / "encoder"))
    return model, model.encode(["w7 w9 w4", "w5"], convert_to_tensor=True)


def image():
    import diffusers

    pipeline = diffusers.DiffusionPipeline.from_pretrained(source / "diffusion").to("cpu")
    torch.manual_seed(0)
    return pipeline.unet, pipeline("a mill", num_inference_steps=2, output_type="pt").images


results = {}
for name in cases:
    model, value = globals()[name]()
    results[name] = {"value": value, "kinds": sorted({type(each).__name__ for each in model.parameters()})}
torch.save(results, out / "results.pt")
