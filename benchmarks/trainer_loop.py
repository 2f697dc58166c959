"""Runs Hugging Face's Trainer a step at a time, so that it can take turns with other contenders."""

import itertools
import queue
import tempfile
import threading
from typing import Any

import torch
import transformers
from settings import Setting
from torch import Tensor


class SteppedTrainer(transformers.TrainerCallback):
    """train() owns its loop, so it gets a thread that waits after each step. Only one of the two threads ever runs."""

    def __init__(self, trainer_class: type, model: Any, setting: Setting, **arguments: Any) -> None:
        self._turn: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._done: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._folder = tempfile.TemporaryDirectory()
        self._class, self._model, self._thread = trainer_class, model, None
        self._arguments = {
            "use_cpu": setting.device == "cpu",
            "bf16": setting.device == "cuda",
            "gradient_accumulation_steps": setting.micro_batches,
            "optim": "adamw_torch_fused",
            "learning_rate": 1e-4,
            "max_steps": 10**6,
            "logging_strategy": "no",
            "logging_nan_inf_filter": False,  # which waits for the GPU at every step
            "save_strategy": "no",
            "disable_tqdm": True,
            **arguments,
        }

    def step(self, tokens: Tensor) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._train, args=[tokens.cpu()], daemon=True)
            self._thread.start()
        else:
            self._turn.put(None)
        if error := self._done.get():
            raise error

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._done.put(None)
        self._turn.get()

    def _train(self, tokens: Tensor) -> None:
        try:
            args = transformers.TrainingArguments(
                self._folder.name, per_device_train_batch_size=len(tokens), **self._arguments
            )
            rows = [{"input_ids": row, "labels": row} for row in tokens]
            data = list(itertools.islice(itertools.cycle(rows), 1000 * len(rows) * torch.distributed.get_world_size()))
            self._class(self._model, args, train_dataset=data, callbacks=[self]).train()
        except BaseException as error:
            self._done.put(error)
