"""How long the Trainer stands still for a checkpoint, with the callback and without."""

import os
import random
import shutil
import time
from pathlib import Path

import torch

from benchmarks.measure import report_ratio, report_times
from safeckpt.tensorio import in_flight

MODEL = "distilbert/distilgpt2"
STOCK, SYNCED = "stock Trainer", "stock Trainer + sync"
OURS, BACKGROUND = "SafeCheckpointCallback()", "SafeCheckpointCallback(background=True)"


def pauses(folder: Path, name: str, device: str, saves: int) -> list[float]:
    """From the end of a step to `on_save`. Each checkpoint is on the disk before the next step starts."""
    from transformers import (
        AutoModelForCausalLM,
        AutoTokenizer,
        PrinterCallback,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    from safeckpt.integrations.transformers import SafeCheckpointCallback

    times: list[float] = []

    class Stopwatch(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            self.started = time.perf_counter()

        def on_save(self, *_: object, **__: object) -> None:
            if name == SYNCED:
                os.sync()
            times.append(time.perf_counter() - self.started)
            in_flight.wait_for(os.fspath(folder))
            os.sync()

    safe = [SafeCheckpointCallback(background=name == BACKGROUND)] if name in (OURS, BACKGROUND) else []
    tokens = torch.arange(8)
    settings = {"max_steps": saves, "save_steps": 1, "save_total_limit": 2, "use_cpu": device == "cpu"}
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(MODEL),
        TrainingArguments(os.fspath(folder), report_to=[], disable_tqdm=True, **settings),
        train_dataset=[{"input_ids": tokens, "labels": tokens}],
        processing_class=AutoTokenizer.from_pretrained(MODEL),
        data_collator=torch.utils.data.default_collate,
        callbacks=[Stopwatch(), *safe],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    shutil.rmtree(folder)
    return times


def pause(folder: Path, rounds: int, device: str) -> None:
    print(f"The Trainer's pause for a checkpoint of {MODEL} with AdamW, from the second on")
    times: dict[str, list[float]] = {name: [] for name in (STOCK, SYNCED, OURS, BACKGROUND)}
    shuffler = random.Random(0)
    for _ in range(-(-rounds // 3)):
        for name in shuffler.sample(list(times), len(times)):
            times[name] += pauses(folder / "trainer", name, device, saves=4)[1:]
    medians = report_times(times)
    report_ratio(medians, OURS, [STOCK], target=0.6)
    report_ratio(medians, OURS, [SYNCED])
    report_ratio(medians, BACKGROUND, [STOCK], target=0.25)
