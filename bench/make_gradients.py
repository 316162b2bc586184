"""Make real gradients from a public model, for the benchmark's --input and --tensors.

    python bench/make_gradients.py distilgpt2 gradients.npy --values 4194304

Each rank is one backward pass on its own batch, from the same pretrained weights. The text is the
language reference that ships with Python, and the photographs ship with scikit-image. This writes
FILE.npy, of shape [ranks, n], and the tensors' names and sizes to FILE.tensors.json.

Needs `pip install torch transformers scikit-image`, and downloads the model from Hugging Face.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import skimage.data
import torch
import transformers

RUN = 16384  # lpcoll's tile: whole blocks, and several rows of any matrix
TOKENS = 64
PIXELS = 224
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")

Batch = dict[str, torch.Tensor]
Task = tuple[torch.nn.Module, Callable[[int], Batch]]


def passages(
    name: str,
) -> tuple[transformers.PreTrainedTokenizerBase, Callable[[int], torch.Tensor]]:
    """Return a model's tokenizer, and a function that draws so many passages of tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    windows = tokens.unfold(0, TOKENS, 1)
    return tokenizer, lambda size: windows[torch.randint(len(windows), (size,))]


def next_token_task(name: str) -> Task:
    """A causal language model predicts each next token."""
    _, draw = passages(name)

    def batch(size: int) -> Batch:
        tokens = draw(size)
        return {"input_ids": tokens, "labels": tokens}

    return transformers.AutoModelForCausalLM.from_pretrained(name), batch


def masked_token_task(name: str) -> Task:
    """An encoder fills in 15% of the tokens."""
    tokenizer, draw = passages(name)

    def batch(size: int) -> Batch:
        tokens = draw(size)
        hidden = torch.rand(tokens.shape) < 0.15
        return {
            "input_ids": tokens.masked_fill(hidden, tokenizer.mask_token_id),
            "labels": tokens.masked_fill(~hidden, -100),
        }

    return transformers.AutoModelForMaskedLM.from_pretrained(name), batch


def image_task(name: str) -> Task:
    """An image model with a new head learns which photograph a crop comes from."""
    images = [
        torch.tensor(getattr(skimage.data, photo)()).permute(2, 0, 1) for photo in PHOTOGRAPHS
    ]

    def crop(image: torch.Tensor) -> torch.Tensor:
        top, left = (int(torch.randint(side - PIXELS, ())) for side in image.shape[1:])
        return image[:, top : top + PIXELS, left : left + PIXELS] / 127.5 - 1

    def batch(size: int) -> Batch:
        labels = torch.randint(len(images), (size,))
        return {"pixel_values": torch.stack([crop(images[i]) for i in labels]), "labels": labels}

    model = transformers.AutoModelForImageClassification.from_pretrained(
        name, num_labels=len(images), ignore_mismatched_sizes=True
    )
    return model, batch


MODELS = {
    "distilgpt2": (next_token_task, "distilbert/distilgpt2"),
    "distilbert": (masked_token_task, "distilbert/distilbert-base-uncased"),
    "resnet50": (image_task, "microsoft/resnet-50"),
    "vit": (image_task, "google/vit-base-patch16-224"),
}


def sample(total: int, values: int | None) -> np.ndarray:
    """Return a mask of evenly spaced runs that hold about `values` of `total` values."""
    runs = -(-total // RUN)
    wanted = runs if values is None else min(runs, -(-values // RUN))
    kept = np.zeros(runs, bool)
    kept[(2 * np.arange(wanted) + 1) * runs // (2 * wanted)] = True
    return kept.repeat(RUN)[:total]


def main() -> None:
    """Write the two files."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("file", type=Path, help="the .npy file to write")
    parser.add_argument("--ranks", type=int, default=4, help="rows (%(default)s)")
    parser.add_argument("--batch", type=int, default=4, help="examples per rank (%(default)s)")
    parser.add_argument("--values", type=int, help="keep about this many values per row (all)")
    flags = parser.parse_args()
    if min(flags.ranks, flags.batch, 1 if flags.values is None else flags.values) < 1:
        parser.error("--ranks, --batch and --values must be at least 1")
    if flags.file.suffix != ".npy" or not flags.file.parent.is_dir():
        parser.error("name a .npy file in a folder that exists")

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    task, name = MODELS[flags.model]
    model, batch = task(name)
    model.train()
    parameters = dict(model.named_parameters())
    sizes = [parameter.numel() for parameter in parameters.values()]
    kept = sample(sum(sizes), flags.values)

    rows = np.empty((flags.ranks, np.count_nonzero(kept)), np.float32)
    for row in rows:
        model.zero_grad()
        model(**batch(flags.batch)).loss.backward()
        row[:] = torch.cat([p.grad.ravel() for p in parameters.values()]).numpy()[kept]

    counts = [int(part.sum()) for part in np.split(kept, np.cumsum(sizes)[:-1])]
    tensors = [{"name": n, "count": c} for n, c in zip(parameters, counts, strict=True) if c]
    document = {"format": 1, "model": name, "tensors": tensors}
    flags.file.with_suffix(".tensors.json").write_text(json.dumps(document, indent=1) + "\n")
    np.save(flags.file, rows)
    print(f"{flags.file}: {list(rows.shape)}, {len(tensors)} tensors of {name}")


if __name__ == "__main__":
    main()
