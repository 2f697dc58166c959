"""A script that knows nothing of deepcompile: MODEL, and then Trainer's own arguments."""

import sys

import torch
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(sys.argv[2:])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
texts = torch.randint(3, model.config.vocab_size, (32, 8), generator=torch.Generator().manual_seed(0))
trainer = Trainer(model, args, train_dataset=[{"input_ids": text, "labels": text} for text in texts])
trainer.train(args.resume_from_checkpoint)
trainer.save_model()
