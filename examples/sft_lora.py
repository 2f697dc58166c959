"""Fine-tune a chat model with TRL's SFTTrainer and LoRA at stage 3, then ask it a question.

launch/sft.sh
"""

import argparse
import builtins
import inspect
from pathlib import Path

import torch
import torch.distributed as dist
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import SFTConfig, SFTTrainer

from deepcompile.integrations.transformers import with_zero


def question(name: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"What does Python's {name}() do?"}]


def questions_and_answers() -> Dataset:
    """Each built-in function, answered by the first paragraph of its own documentation."""
    rows = []
    for name, function in inspect.getmembers(builtins, inspect.isbuiltin):
        answer = " ".join((function.__doc__ or "").partition("\n\n")[0].split())
        if not name.startswith("_") and answer.endswith("."):
            rows.append({"prompt": question(name), "completion": [{"role": "assistant", "content": answer}]})
    return Dataset.from_list(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hugging Face hub, or a folder")
    add("--steps", type=int, default=20)
    add("--output", type=Path, default=Path("build/sft-lora"), help="a folder for the adapter (%(default)s)")
    add("--compiler", choices=["inductor", "eager"], default="inductor", help="eager starts sooner")
    args = parser.parse_args()

    set_seed(0)
    on_gpu = torch.cuda.is_available()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    trainer = with_zero(SFTTrainer, zero_stage=3)(
        model=AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16 if on_gpu else torch.float32),
        processing_class=tokenizer,
        train_dataset=questions_and_answers(),
        peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        args=SFTConfig(
            str(args.output),
            use_cpu=not on_gpu,
            bf16=on_gpu,
            max_steps=args.steps,
            per_device_train_batch_size=2,
            learning_rate=2e-3,
            gradient_checkpointing=False,
            logging_steps=5,
            save_strategy="no",
            torch_compile_backend=args.compiler,
        ),
    )
    trainer.train()
    trainer.save_model()

    prompt = tokenizer.apply_chat_template(question("sorted"), add_generation_prompt=True, return_tensors="pt")
    text = trainer.model.eval().generate(**prompt.to(trainer.args.device), max_new_tokens=30)  # on every rank
    if trainer.is_world_process_zero():
        answer = tokenizer.decode(text[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        print(f"The adapter is in {args.output}.\nQ: {question('sorted')[0]['content']}\nA: {answer}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
