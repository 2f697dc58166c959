"""A script that knows nothing of deepcompile: MODEL OUTPUT [CHECKPOINT]."""

import sys

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

name, output, *checkpoint = sys.argv[1:]
accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
model = AutoModelForCausalLM.from_pretrained(name).train()
texts = torch.randint(3, model.config.vocab_size, (16, 8), generator=torch.Generator().manual_seed(0))
optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(texts, 2))
if checkpoint:
    accelerator.load_state(*checkpoint)
for epoch in range(len(checkpoint), 2):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch, labels=batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(f"{output}/checkpoint-{2 * epoch + 2}")
if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(output)
accelerator.end_training()
