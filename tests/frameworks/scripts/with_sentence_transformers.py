"""A script that knows nothing of deepcompile: MODEL, and then Trainer's own arguments."""

import sys

import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import evaluation, losses, modules
from transformers import HfArgumentParser

(args,) = HfArgumentParser(SentenceTransformerTrainingArguments).parse_args_into_dataclasses(sys.argv[2:])
torch.manual_seed(0)
encoder = modules.Transformer(sys.argv[1])
width = encoder.auto_model.config.hidden_size
model = SentenceTransformer(modules=[encoder, modules.Pooling(width), modules.Dense(width, 8)], device="cpu")
first, second = ([f"w{row % 19} w{row * step % 17} w{row % 5}" for row in range(32)] for step in (2, 3))
trainer = SentenceTransformerTrainer(
    model,
    args,
    Dataset.from_dict({"anchor": first, "positive": second}),
    loss=losses.MultipleNegativesRankingLoss(model),
    evaluator=evaluation.TranslationEvaluator(first[:5], second[:5], batch_size=2),  # 3 texts on a rank, and 2
)
trainer.train(args.resume_from_checkpoint)
trainer.save_model()
