"""Each PEFT method on a tiny Llama. The base is the same in each launch, and what the adapter draws is not."""

import tempfile
from functools import partial

import peft
import torch

import safeckpt
from tests.support.models import tiny
from tests.sweeps.oracle import BEFORE, Case, verdict

TOKENS = torch.arange(16).view(2, 8)
LAYERS = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}

# Where the defaults do not fit a tiny model.
SETTINGS = {
    "ADALORA": LAYERS | {"total_step": 12, "init_r": 4, "target_r": 2, "tinit": 1, "tfinal": 6},
    "ADAMSS": LAYERS | {"r": 4, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "task_type": "CAUSAL_LM"},
    "BOFT": LAYERS | {"boft_block_size": 4},
    "C3A": LAYERS | {"block_size": 4},
    "CARTRIDGE": PROMPT,
    "CPT": {"task_type": "CAUSAL_LM", "cpt_token_ids": [1, 2], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 2]},
    "FOURIERFT": LAYERS | {"n_frequency": 8},
    "GRALORA": LAYERS | {"r": 4},
    "IA3": LAYERS | {"feedforward_modules": []},
    "LN_TUNING": {},
    "MISS": LAYERS | {"r": 4},
    "MULTITASK_PROMPT_TUNING": PROMPT | {"num_tasks": 2},
    "OFT": LAYERS | {"oft_block_size": 4},
    "P_TUNING": PROMPT | {"encoder_hidden_size": 4},
    "POLY": LAYERS | {"n_tasks": 2, "task_type": "CAUSAL_LM"},
    "PREFIX_TUNING": PROMPT,
    "PROMPT_TUNING": PROMPT,
    "PSOFT": LAYERS | {"r": 4},
    "PVERA": LAYERS | {"r": 4},
    "RANDLORA": LAYERS | {"r": 4},
    "ROAD": LAYERS | {"group_size": 4},
    "SHADOW": {"task_type": "CAUSAL_LM"},
    "SHIRA": LAYERS | {"r": 2, "random_seed": 3},
    "TRAINABLE_TOKENS": {"token_indices": [1, 5]},
    "VBLORA": LAYERS | {"vector_length": 4, "num_vectors": 8},
    "WAVEFT": LAYERS | {"n_frequency": 8},
}
VARIANTS = {
    "DoRA": ("LORA", {"use_dora": True}),
    "PiSSA": ("LORA", {"init_lora_weights": "pissa"}),
    "OLoRA": ("LORA", {"init_lora_weights": "olora"}),
    "LoRA-biases": ("LORA", {"bias": "all", "lora_bias": True}),
    "LoRA-head": ("LORA", {"modules_to_save": ["lm_head"], "trainable_token_indices": [1, 2]}),
    "LoRA-embedding": ("LORA", {"target_modules": ["embed_tokens", "q_proj"]}),
    "VBLoRA-topk": ("VBLORA", {"save_only_topk_weights": True}),
    "VeRA-seeded": ("VERA", {"save_projection": False}),
    "projected-prefix": ("PREFIX_TUNING", {"prefix_projection": True, "encoder_hidden_size": 4}),
    "LSTM-prompt": ("P_TUNING", {"encoder_reparameterization_type": "LSTM"}),
}


def base():
    torch.manual_seed(7)
    return tiny("LlamaForCausalLM", attention_bias=True, use_cache=False).train()


def adapted(method, seed=0, **changes):
    model = base()
    settings = SETTINGS.get(method, LAYERS) | changes
    with tempfile.TemporaryDirectory() as folder:
        if method == "XLORA":  # which mixes adapters that have been saved
            adapted("LORA", init_lora_weights=False).save_pretrained(folder)
            settings = {
                "task_type": "CAUSAL_LM",
                "hidden_size": 16,
                "xlora_size": 8,
                "adapters": {"0": folder, "1": folder},
            }
        torch.manual_seed(seed)
        return peft.get_peft_model(model, peft.PEFT_TYPE_TO_CONFIG_MAPPING[method](**settings))


def build(method, changes, seed):
    model = adapted(method, seed, **changes)
    return {"model": model, "optimizer": torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)}


def output(model):
    method = model.peft_config["default"].peft_type
    tasks = {"task_ids": torch.tensor([0, 1])} if method in ("POLY", "MULTITASK_PROMPT_TUNING") else {}
    return model(input_ids=TOKENS, labels=TOKENS, **tasks)


def step(state, number):
    model = state["model"]
    output(model).loss.backward()
    state["optimizer"].step()
    if model.peft_config["default"].peft_type == "ADALORA" and number < BEFORE:  # it has pruned ranks by the save
        model.base_model.update_and_allocate(number)
    state["optimizer"].zero_grad()


def of_peft():
    methods = {method.value: (method.value, {}) for method in peft.PEFT_TYPE_TO_CONFIG_MAPPING}
    for name, (method, changes) in (methods | VARIANTS).items():
        yield name, Case(partial(build, method, changes), step)


def outcome(each, folder):
    """The verdict. The model alone must come back from the run's checkpoint too."""
    found = verdict(each, folder)
    with safeckpt.Checkpointer(folder / "run", state := each.build(2)) as ckpt:
        ckpt.resume()
    safeckpt.load_into(model := each.build(3)["model"], folder / "run" / f"checkpoint-{BEFORE}")
    assert torch.equal(output(model.eval()).logits, output(state["model"].eval()).logits)
    return found
