"""The `headrace` program's interface as a record that later releases must satisfy. See tests/releases/README.md."""

import json
import re

from support.models import run_program

# `launch` takes other launchers' flags and does not show them, so what they do is recorded.
_LAUNCHES = [
    "--num-processes 2 --grace 1 --timeout 7 --main-process-port 29641",
    "--num_processes 4 --num_machines 2 --machine_rank 1 --main_process_ip 127.0.0.2 --main_process_port 29642",
    "--nproc-per-node 2 --nnodes 2 --node-rank 1 --master-addr 127.0.0.2 --master-port 29643",
    "--nproc_per_node 2 --num-nodes 2 --node_rank 1 --master_addr 127.0.0.2 --master_port 29644",
    "--num-gpus 2 --main-process-port 29645 --standalone --multi-gpu --no-local-rank",
    "--num_gpus 1 --num_nodes 1 --main-process-port 29646 --multi_gpu --no_local_rank --no_python",
    "--mixed-precision bf16 --dynamo-backend inductor --gpu-ids 0,1 --cpu --main-process-port 29647",
    "--mixed_precision fp16 --dynamo_backend no --gpu_ids 1 --main-process-port 29648",
    "--use-deepspeed --deepspeed-config-file a.json --zero-stage 3 --main-process-port 29649",
    "--use_deepspeed --deepspeed_config_file b.json --zero_stage 2 --main-process-port 29650",
]
_MACHINE_DEPENDENT = ("OMP_NUM_THREADS",)


def _help(*command):
    done = run_program(*command, "--help")
    return done.stdout if done.returncode == 0 else ""


def _section(text, heading):
    found = re.search(rf"^{heading}:\n(.*?)(?:\n\n|\Z)", text, re.MULTILINE | re.DOTALL)
    return found[1] if found else ""


def describe_command(command):
    text, options = _help(command), {}
    for entry in re.split(r"^  (?=-)", _section(text, "Options"), flags=re.MULTILINE)[1:]:
        names, *value = re.split(r"\s\s| Excludes:", entry)[0].split()
        # A default of several words is a description, which may be reworded.
        default = re.search(r"\(default: (\w+)[,)]", entry)
        for name in names.split(","):
            options[name] = {"takes_value": bool(value)} | ({"default": default[1]} if default else {})
    entries = re.findall(r"^  (\w+)( REQUIRED)?", _section(text, "Positionals"), re.MULTILINE)
    return {"positionals": [name if is_required else f"[{name}]" for name, is_required in entries], "options": options}


def _variables_of_ranks(flags):
    """Each variable that any rank gets, as NAME=value."""
    done = run_program("launch", *flags.split(), "/usr/bin/env", env={})
    return sorted({line for line in done.stdout.splitlines() if not line.startswith(_MACHINE_DEPENDENT)})


def _keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in _keys(item, f"{path}[]")}
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in _keys(item, f"{path}.{name}")}
    return {path}


def _json_keys(command, checkpoint):
    done = run_program(*command.split(), checkpoint, "--json")
    return sorted(_keys(json.loads(done.stdout))) if done.returncode == 0 else []


def describe_program(checkpoint, like=None):
    """With `like`, only what that record has. `checkpoint` is something to inspect."""
    commands = like["commands"] if like else re.findall(r"^  (\w+)", _section(_help(), "Subcommands"), re.MULTILINE)
    return {
        "commands": {command: describe_command(command) for command in commands},
        "launches": {flags: _variables_of_ranks(flags) for flags in (like["launches"] if like else _LAUNCHES)},
        "json": {command: _json_keys(command, checkpoint) for command in ("inspect --check", "plan --budget 1MB")},
    }


def broken_commands(recorded, current):
    """A sentence for each way in which a command line that suited the record would fail, or do something else."""
    for command, old in recorded["commands"].items():
        new = current["commands"][command]
        required = [sum(not name.startswith("[") for name in each["positionals"]) for each in (old, new)]
        old_names, new_names = ([name.strip("[]") for name in each["positionals"]] for each in (old, new))
        if new_names[: len(old_names)] != old_names or required[1] > required[0]:
            yield f"{command} no longer takes {' '.join(old['positionals'])}"
        for name, option in old["options"].items():
            if name not in new["options"]:
                yield f"{command} {name} is gone"
            elif changed := [key for key, value in option.items() if new["options"][name].get(key) != value]:
                yield f"{command} {name} has another {changed[0]}"
    for part in ("launches", "json"):
        for command, promised in recorded[part].items():
            yield from (f"{command} no longer gives {each}" for each in promised if each not in current[part][command])
