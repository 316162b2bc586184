"""Trainer with compressed gradients: torchrun --nproc-per-node 2 transformers_trainer.py"""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import lpcoll.transformers

config = LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=1,
    num_attention_heads=4,
)
texts = torch.tensor(list(b"Fewer bits, and the same loss.  " * 64)).view(64, -1)

with tempfile.TemporaryDirectory() as directory:
    trainer = Trainer(
        LlamaForCausalLM(config),
        TrainingArguments(directory, max_steps=8, save_strategy="no", use_cpu=True),
        train_dataset=[{"input_ids": text, "labels": text} for text in texts],
    )
    compression = lpcoll.transformers.compress(trainer, codec="adaptive:bits=8")
    trainer.train()

trainer.accelerator.print("bytes saved", compression.stats().bytes_saved)
trainer.accelerator.end_training()
