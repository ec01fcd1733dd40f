"""The Trainer callback under DeepSpeed and FSDP: on two ranks, and then on three from their checkpoints."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import safeckpt
from safeckpt.core.parallel.optimizers import bare
from tests.support.cases import case, folder, rank, run_cases
from tests.support.compare import assert_same
from tests.support.depth import if_thorough
from tests.support.engines_on_cpu import assert_runs_under, deepspeed_config, engine_on_cpu
from tests.support.files import count_bytes_read, flip
from tests.support.runs import steps_in
from tests.support.sharded import weights_of
from tests.support.trainers import IS_VERSION_4, Rows, gpt2, lora, on, pickles_in, trained, transformers
from tests.support.versions import is_older

peft = pytest.importorskip("peft")


def run(kind, root, model=gpt2, deepspeed=None, fsdp=None, **settings):
    usual = {"per_device_train_batch_size": 2, "num_train_epochs": 1.5, "save_steps": 3, "timeout": 60}
    if kind.startswith("zero"):
        usual |= {"deepspeed": deepspeed_config(kind, **deepspeed or {}), "bf16": kind.endswith("bf16")}
    else:
        config = {"version": int(kind[-1]), "sync_module_states": False} | (fsdp or {})
        usual |= {"fsdp": "full_shard auto_wrap" if IS_VERSION_4 else True, "fsdp_config": config}
    with engine_on_cpu(kind):
        made = trained(root, model, **usual | settings)
        assert_runs_under(kind, made.model_wrapped)
        made.weights = weights_of(made.model_wrapped)
        if settings.get("safe", True):
            made.save_model(root / "out")
    dist.barrier()
    return made


def resumes(kind, root, model=gpt2, **settings):
    unbroken = run(kind, root, model, **settings)
    for step in (3, *if_thorough(6)):
        resumed = run(kind, root / str(step), model, resume=root / f"checkpoint-{step}", seed=1, **settings)
        assert_same(resumed.weights, unbroken.weights)
    assert not pickles_in(root)
    return unbroken


def from_pretrained(path):
    with engine_on_cpu("fsdp2"):  # which makes transformers forget ZeRO-3
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
        model, report = transformers.AutoModelForCausalLM.from_pretrained(path, dtype="auto", output_loading_info=True)
    assert not any(report.values()) and model.config.architectures == ["GPT2LMHeadModel"]
    return weights_of(model)


@case("zero3-bf16", "zero2-fp32", "fsdp2", "fsdp1")
def checkpoints_resume_and_export(kind):
    root = folder / kind
    unbroken = resumes(kind, root, background=kind in ("fsdp2", "zero3-bf16"))
    assert_same(from_pretrained(root / "out"), unbroken.weights)
    if rank == 0:
        safeckpt.convert(root / "checkpoint-9", f"{root}/converted/")
        assert_same(from_pretrained(root / "converted"), unbroken.weights)


@case("zero3-bf16", "fsdp2", thorough=["zero2-fp32", "fsdp1"])
def the_best_model_is_loaded(kind):
    best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True, "greater_is_better": True}
    made = run(kind, root := folder / f"best-{kind}", **best, metric_for_best_model="loss", save_total_limit=2)
    step = json.loads((root / "checkpoint-9/trainer_state.json").read_text())["best_global_step"]
    assert steps_in(root) == [step if step < 9 else 6, 9] and (step == 3 or is_older("torch", "2.13"))
    assert_same(made.weights, dict(sorted(safeckpt.load(root / f"checkpoint-{step}")["model"].items())))
    assert_same(from_pretrained(root / "out"), made.weights)


@case("zero3-fp32", thorough=["fsdp2"])
def an_adapter_resumes_and_opens_in_peft(kind):
    unbroken = resumes(kind, root := folder / f"peft-{kind}", lora)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    for place in ("checkpoint-9", "out"):
        opened = weights_of(peft.PeftModel.from_pretrained(lora().unload(), root / place))
        assert_same(opened, unbroken.weights)
    assert not list(root.glob("checkpoint-9/state/model*"))
    with pytest.raises(safeckpt.MismatchError, match="another base model"):
        run(kind, root / "other", lambda: lora(base_seed=8), resume=root / "checkpoint-3")


@case(deepspeed=True)
def deepspeeds_own_optimizer_and_scheduler():
    own = {
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
    }
    settings = {"warmup_steps": 5, "gradient_accumulation_steps": 2, "max_steps": 8}
    resumes("zero3-fp32", folder / "own", deepspeed=own, **settings)


@case("fsdp2", "zero3-bf16", "zero2-fp32", thorough=["fsdp1"])
def a_damaged_piece_is_passed_over(kind):
    root, expected = folder / kind, from_pretrained(folder / kind / "out")
    dist.barrier()
    damaged = {9: "optimizer.pieces-0", 6: "model.pieces-1" if kind != "zero2-fp32" else "optimizer.pieces-1"}
    for step in damaged if rank == 0 else ():
        flip(root / f"checkpoint-{step}/state/{damaged[step]}.safetensors", -1)
    dist.barrier()
    seen = []
    made = run(kind, root, resume=True, seed=1, callbacks=[on("on_train_begin", seen.append)])
    assert seen == [3]
    assert_same(made.weights, expected)


@case(
    "fsdp2",
    "zero3-bf16",
    thorough=["zero2-bf16", "zero2-fp32", "zero3-fp32", "fsdp1"],
    skip="reads twice" * IS_VERSION_4,
)
def a_restart_reads_each_shard_once(root, kind):
    def wide():
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=32, n_embd=256, n_layer=2, n_head=2))

    run(kind, root, wide, max_steps=1)
    own = (path for path in root.glob("checkpoint-1/**/*") if f"pieces-{1 - rank}" not in path.name)
    size = sum(path.stat().st_size for path in own)
    with pytest.MonkeyPatch.context() as patch:
        counts, seen = count_bytes_read(patch), []
        run(
            kind,
            root,
            wide,
            max_steps=1,
            resume=True,
            callbacks=[on("on_train_begin", lambda _: seen.append(sum(counts)))],
        )
    assert 0.9 < seen[0] / size < 1.1, seen[0] / size


class OwnSave(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        # Before transformers 5.23 only the ranks that save get here, so subclasses did not ask.
        if self.args.should_save or not hasattr(self, "is_distributed_loading_by_transformers"):
            safeckpt.save_file(state_dict, Path(output_dir).parent / "seen.safetensors")
        super()._save(output_dir, state_dict)


@case("zero3-fp32")
def a_subclass_gets_whole_weights(kind):
    made = run(kind, root := folder / "subclass", cls=OwnSave, max_steps=3)
    assert_same(dict(sorted(safeckpt.load(root / "seen.safetensors").items())), made.weights)
    assert_same(from_pretrained(root / "checkpoint-3"), made.weights)
    assert run(kind, root, cls=OwnSave, max_steps=4, resume=True).state.global_step == 4


@case(("zero3-bf16", "fsdp2"), ("fsdp2", "zero3-bf16"), ranks=3)
def goes_on_under(saved, kind):
    source, at_start = folder / saved / "checkpoint-3", {}

    class Looking(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            at_start.update(safeckpt.normalize(model, dedupe=False).tensors)

    assert run(kind, folder / f"{saved}-{kind}", resume=source, seed=1, callbacks=[Looking()]).state.global_step == 6
    if rank == 0:
        safeckpt.convert(source, folder / "fp32", entry="model", dtype=torch.float32)
        for name, value in safeckpt.load(folder / "fp32").items():
            assert_same(at_start[name], value.to(at_start[name].dtype))


STOCK = {
    "zero2-bf16": {},
    "zero3-bf16": {},
    "fsdp2": {"fsdp": {"state_dict_type": "SHARDED_STATE_DICT"}},
    "fsdp2-full": {"fsdp": {"state_dict_type": "FULL_STATE_DICT"}},
    "fsdp2-lora": {"fsdp": {"state_dict_type": "SHARDED_STATE_DICT"}},
}
NO_STOCK_LORA = "its own scheduler fails once DeepSpeed has dropped an empty group" * IS_VERSION_4


def engine_of(name):
    return name.removesuffix("-lora").removesuffix("-full")


@case("zero3-fp32-lora", "zero2-fp32-lora", skip=NO_STOCK_LORA)
@case(*STOCK)
def a_stock_checkpoint_resumes_exactly(name):
    root, settings = folder / f"stock-{name}", STOCK.get(name, {}) | {"data": Rows(noisy=False)}
    if "lora" in name:
        settings["model"] = lambda: lora(unfreeze=False)
    unbroken = run(engine_of(name), root, safe=False, **settings)
    resumed = run(engine_of(name), root / "ours", resume=root / "checkpoint-6", seed=1, **settings)
    assert_same(resumed.weights, unbroken.weights)
    assert safeckpt.latest(root) == str(root / "checkpoint-9") and safeckpt.verify(root / "checkpoint-9").ok
    assert safeckpt.load(root / "checkpoint-9")["optimizer"]["state"]
    if rank == 0:
        assert_exports(root, settings.get("model", gpt2), unbroken.weights)


def assert_exports(root, make, weights):
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    (model := make()).to(next(iter(weights.values())).dtype).load_state_dict(weights)
    model.save_pretrained(theirs := root / "theirs")
    if is_adapter := make is not gpt2:
        model.unload().save_pretrained(root / "base")
    safeckpt.export(root / "checkpoint-9", root / "exported", config=theirs, base=root / "base" if is_adapter else None)
    assert safeckpt.diff(root / "exported", theirs).equal
    if root.name.endswith("bf16"):  # a tie's second name gets the master weights too
        safeckpt.convert(root / "checkpoint-9", f"{root}/wide/", dtype=torch.float32)
        head = safeckpt.load(root / "wide")["lm_head.weight"]
        assert not head.equal(head.bfloat16().float())


@case(("zero3-bf16", "fsdp2"), ("fsdp2", "zero2-fp32"), ("fsdp2-full", "fsdp1"), ("zero2-bf16", "zero3-bf16"), ranks=3)
def a_stock_checkpoint_goes_on_under(saved, kind):
    source, seen = folder / f"stock-{saved}" / "checkpoint-3", folder / f"seen-{saved}"

    class Looking(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, optimizer, lr_scheduler, **_):
            safeckpt.save({"model": model, "optimizer": optimizer, "scheduler": lr_scheduler}, seen)

    assert run(kind, folder / f"on-{saved}", resume=source, seed=1, callbacks=[Looking()]).state.global_step == 6
    found, expected = (as_plain(path) for path in (seen, source))
    assert_same(found, expected)


@case(("zero3-fp32", "fsdp2"), ("fsdp2", "zero2-fp32"), ranks=3, skip=NO_STOCK_LORA)
def a_stock_adapter_goes_on_under(saved, kind):
    """DeepSpeed has dropped the group without weight decay, which is empty."""
    source = folder / f"stock-{saved}-lora" / "checkpoint-3"
    made = run(kind, folder / f"lora-on-{saved}", lambda: lora(unfreeze=False), resume=source, seed=1)
    assert {int(each["step"]) for each in bare(made.optimizer).state.values()} == {made.state.global_step} == {6}


def as_plain(path):
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    named = list((model := gpt2()).named_parameters())
    groups = [[each for _, each in named if (each.dim() > 1) == decays] for decays in (True, False)]
    optimizer = torch.optim.AdamW([{"params": each} for each in groups])
    safeckpt.load_into({"model": model, "optimizer": optimizer}, path)
    states = [dict(sorted(optimizer.state[each].items())) for _, each in named]
    return model.state_dict(), states, safeckpt.load(path, keys="scheduler")["scheduler"]["last_epoch"]


if __name__ == "__main__":
    run_cases()
