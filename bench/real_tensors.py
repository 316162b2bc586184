"""The bf16 weights, gradients and AdamW steps of public models, as flat arrays of their bits.

The weights are trained in float32 and rounded to bf16, as under mixed precision. The text is the
language reference that ships with Python. SmolLM2 is published in bf16, so its weights start as far
as can be from a change of their rounding, and at 1e-6 fewer change than later in a run. Results are
kept in build/real-tensors.
"""

import copy
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

MODELS = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
}
RATES = ("1e-6", "1e-5", "1e-4")
STEPS = 8
BATCH, TOKENS = 2, 64
FOLDER = Path(__file__).resolve().parent.parent / "build" / "real-tensors"


def _make(name: str, folder: Path) -> None:
    import torch
    import transformers

    def save(part: str, tensors: list[torch.Tensor]) -> None:
        flat = torch.cat([t.detach().bfloat16().ravel() for t in tensors])
        np.save(folder / "partial.npy", flat.view(torch.uint16).numpy())
        (folder / "partial.npy").replace(folder / f"{part}.npy")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = " ".join(" ".join(topics.values()).split())
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    windows = torch.tensor(tokens).unfold(0, TOKENS, 1)
    pretrained = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    save("weights", list(pretrained.parameters()))
    for rate in RATES:
        torch.manual_seed(0)
        model = copy.deepcopy(pretrained).train()
        parameters = list(model.parameters())
        optimizer = torch.optim.AdamW(parameters, lr=float(rate), fused=True)
        for step in range(STEPS):
            batch = windows[torch.randint(len(windows), (BATCH,))]
            optimizer.zero_grad()
            model(input_ids=batch, labels=batch).loss.backward()
            if step == 0 and rate == RATES[0]:
                save("gradients", [p.grad for p in parameters])
            if step == STEPS - 1:
                save(f"before-{rate}", parameters)
            optimizer.step()
        save(f"after-{rate}", parameters)


def load(model: str, part: str) -> np.ndarray:
    """Return "weights", "gradients", or the weights "before-RATE" or "after-RATE" the last step."""
    path = FOLDER / model / f"{part}.npy"
    if not path.exists():
        _make(MODELS[model], path.parent)
    return np.asarray(np.load(path))
