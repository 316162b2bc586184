"""A trainer, and workers that generate text from its latest weights.

    mpirun -n 3 python weight_sync.py, or torchrun. It needs transformers, and downloads the model.

The trainer learns from the samples that a reward prefers. The workers go on generating while it
does so, and while the difference travels. They pause only to apply it.
"""

import argparse
import hashlib

import torch
import transformers

import lpcoll.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--tokens", type=int, default=12, help="that each sample adds to the prompt")
flags = parser.parse_args()

comm = lpcoll.Communicator()
if comm.size < 2:
    parser.error("it needs a trainer and a worker: start it with mpirun -n 3")
torch.manual_seed(comm.rank)
transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
prompt = tokenizer("The weather today is", return_tensors="pt")
start = prompt["input_ids"].shape[1]
dtype = torch.float32 if comm.rank == 0 else torch.bfloat16
model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=dtype).eval()
sync = lpcoll.torch.WeightSync(model, comm)


def generate() -> torch.Tensor:
    length = {"min_new_tokens": flags.tokens, "max_new_tokens": flags.tokens}
    return model.generate(**prompt, **length, do_sample=True, pad_token_id=0)[0]


def train() -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    samples = torch.empty(comm.size - 1, start + flags.tokens, dtype=torch.int64)
    for _ in range(flags.steps):
        for worker, sample in enumerate(samples, start=1):
            comm.recv(sample, worker)
        best = max(samples, key=lambda sample: len(sample.unique()))[None]  # repeats itself least
        model(best, labels=best).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        version, sent = sync.broadcast()
        print(f"version {version}: sent {sent / 1e6:.2f} MB", flush=True)


def work() -> None:
    sample = generate()
    for _ in range(flags.steps):
        comm.send(sample, 0)
        sync.fetch()
        sample = generate()
        while not sync.ready():
            sample = generate()
        text = tokenizer.decode(sample)
        print(f"worker {comm.rank} at version {sync.version}: {text!r}", flush=True)
        sync.apply()


sync.broadcast()  # which sends nothing, if all have loaded the same checkpoint
train() if comm.rank == 0 else work()

digest = hashlib.sha256()
for weights in model.state_dict().values():
    digest.update(weights.bfloat16().flatten().view(torch.uint8).numpy())
print(f"rank {comm.rank} ends at version {sync.version}, SHA-256 {digest.hexdigest()[:16]}")
