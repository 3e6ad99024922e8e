"""transformers' Trainer, TRL's trainers and an Accelerator's loop. Each trains, and then resumes from its middle."""

import copy
import json
import os
import sys
from pathlib import Path

import accelerate
import datasets
import peft
import torch
import transformers

source, out, cases = Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])
RANKS = int(os.environ.get("WORLD_SIZE", "1"))
IDS = torch.randint(2, 300, (14, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in IDS]
TEXTS = [" ".join(f"w{number}" for number in row) for row in IDS.tolist()]
# The fourth step has only the two rows that are left of the epoch.
USUAL = {"max_steps": 5, "gradient_accumulation_steps": 2, "learning_rate": 3e-3, "adam_epsilon": 1e-5, "save_steps": 2}
USUAL |= {"per_device_train_batch_size": 2 // RANKS, "per_device_eval_batch_size": 1, "weight_decay": 0.1}
USUAL |= {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "disable_tqdm": True, "report_to": []}


def language_model(adapts=False, tokens=None):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"])) if adapts else model


def plain_trainer(folder, options):
    model_options = {name: options.pop(name) for name in ("adapts", "tokens") if name in options}
    arguments = transformers.TrainingArguments(folder, **USUAL | options)
    return transformers.Trainer(language_model(**model_options), arguments, train_dataset=ROWS, eval_dataset=ROWS[:4])


def sft(folder, options):
    import trl

    data = datasets.Dataset.from_dict({"text": TEXTS})
    arguments = trl.SFTConfig(folder, **USUAL | {"bf16": False} | options)
    return trl.SFTTrainer(str(source), arguments, train_dataset=data, eval_dataset=data.take(4))


def dpo(folder, options):
    import trl

    data = datasets.Dataset.from_dict({"prompt": ["w3 "] * len(TEXTS), "chosen": TEXTS, "rejected": TEXTS[::-1]})
    arguments = trl.DPOConfig(folder, **USUAL | {"bf16": False} | options)
    return trl.DPOTrainer(str(source), args=arguments, train_dataset=data, eval_dataset=data.take(4))


def logged(trainer, key):
    return torch.tensor([float(entry[key]) for entry in trainer.state.log_history if key in entry])


def with_trainer(make, folder, options):
    found = {}
    if options.pop("evaluates_first", False):
        found["before"] = torch.tensor(make(folder, copy.deepcopy(options)).evaluate()["eval_loss"])
    trainer = make(folder, copy.deepcopy(options))
    trainer.train()
    trainer.save_model(folder / "unbroken")
    found |= {key: logged(trainer, key) for key in ("loss", "eval_loss", "grad_norm")}
    found["wrapper"] = type(trainer.model_wrapped).__module__
    found["moments"] = sorted({type(state["exp_avg"]).__name__ for state in trainer.optimizer.state.values()})
    trainer.accelerator.wait_for_everyone()
    trainer = make(folder, options)
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
    trainer.save_model(folder / "resumed")
    return found


def with_accelerator(folder, options):
    def run(name, first):
        accelerate.state.AcceleratorState._reset_state(True)
        plugin = accelerate.DeepSpeedPlugin(**options) if options else None
        accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, deepspeed_plugin=plugin)
        model, loader = language_model().train(), torch.utils.data.DataLoader(ROWS[:12], batch_size=2 // RANKS)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-8)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        if first:
            accelerator.load_state(folder / "state")
        losses = []
        for epoch in range(first, 2):
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(loss := model(**batch).loss)
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 0.5)
                    optimizer.step()
                    optimizer.zero_grad()
                losses.append(accelerator.gather(loss.detach()[None]).mean())
            accelerator.save_state(folder / ("state" if epoch == 0 else "last"))
        accelerator.unwrap_model(model).save_pretrained(
            folder / name,
            is_main_process=accelerator.is_main_process,
            save_function=accelerator.save,
            state_dict=accelerator.get_state_dict(model),
        )
        moments = sorted({type(state["exp_avg"]).__name__ for state in optimizer.state.values()})
        return {"loss": torch.stack(losses), "wrapper": type(model).__module__, "moments": moments}

    found = run("unbroken", 0)
    run("resumed", 1)
    return found


results = {}
for name, (kind, options) in cases.items():
    if kind == "accelerator":
        results[name] = with_accelerator(out / name, options)
    else:
        results[name] = with_trainer({"trainer": plain_trainer, "sft": sft, "dpo": dpo}[kind], out / name, options)
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
if os.environ.get("RANK", "0") == "0":
    torch.save(results, out / "results.pt")
