"""The training tasks of the convergence study. They were tuned on exact runs only."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gelu, scaled_dot_product_attention

CONTEXT = 32
PRETRAINED = "distilbert/distilgpt2"


@dataclass(frozen=True)
class Task:
    """Texts as rows of tokens, and how a model learns to predict each token from those before."""

    train: Tensor
    validation: Tensor
    model: Callable[[], nn.Module]
    learning_rate: float
    steps: int
    rows_per_rank: int
    ranks: int = 4

    def batches(self, seed: int) -> Tensor:
        """Return the numbers of the rows that each step gives each rank."""
        generator = torch.Generator().manual_seed(seed)
        shape = (self.steps, self.ranks, self.rows_per_rank)
        return torch.randint(len(self.train), shape, generator=generator)

    def optimize(self, model: nn.Module, backward: Callable[[int], object]) -> None:
        """Take all steps. `backward(step)` leaves the averaged gradients in the model."""
        for _ in self.optimizing(model, backward):
            pass

    def optimizing(self, model: nn.Module, backward: Callable[[int], object]) -> Iterator[int]:
        """Take one step at a time, and yield how many have been taken."""
        optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
        for step in range(self.steps):
            warm_up = min(1.0, 10 * (step + 1) / self.steps)
            decay = (1 + math.cos(math.pi * step / self.steps)) / 2
            optimizer.param_groups[0]["lr"] = self.learning_rate * warm_up * decay
            optimizer.zero_grad()
            backward(step)
            optimizer.step()
            yield step + 1

    def validation_loss(self, model: nn.Module) -> float:
        with torch.no_grad():
            total = sum(float(loss(model, rows)) * len(rows) for rows in self.validation.split(32))
        return total / len(self.validation)


def loss(model: nn.Module, rows: Tensor) -> Tensor:
    return cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


def texts() -> tuple[str, str]:
    """Python's language reference, as `help()` shows it; every tenth paragraph is held out."""
    # Topics repeat each other, and a repeated paragraph would leak into the validation set.
    pieces = (piece for topic in topics.values() for piece in topic.split("\n\n"))
    paragraphs = list(dict.fromkeys(" ".join(piece.split()) for piece in pieces))
    return "\n".join(p for i, p in enumerate(paragraphs) if i % 10), "\n".join(paragraphs[::10])


def rows_of(train: list[int], validation: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tokens that occur, and both texts as rows of indices into those."""
    vocabulary, indices = torch.tensor(train + validation).unique(return_inverse=True)
    return (
        vocabulary,
        indices[: len(train)].unfold(0, CONTEXT + 1, 1),
        indices[len(train) :].unfold(0, CONTEXT + 1, CONTEXT),
    )


class Block(nn.Module):  # type: ignore[misc]
    """A causal transformer layer without biases."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = (nn.LayerNorm(width, bias=False) for _ in range(2))
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(*qkv, is_causal=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.down(gelu(self.up(self.mlp_norm(hidden))))


class CharacterModel(nn.Module):  # type: ignore[misc]
    """A transformer of two layers."""

    def __init__(self, vocabulary: int, width: int = 128) -> None:
        super().__init__()
        self.characters = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, vocabulary, bias=False)
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.characters(tokens) + self.positions.weight)))


class Pretrained(nn.Module):  # type: ignore[misc]
    """distilgpt2, without the embeddings that the texts never use: they are nearly half of it."""

    def __init__(self, vocabulary: Tensor) -> None:
        import transformers

        super().__init__()
        self.gpt = transformers.AutoModel.from_pretrained(PRETRAINED).eval()  # no dropout
        self.gpt.wte = nn.Embedding.from_pretrained(self.gpt.wte.weight[vocabulary], freeze=False)
        self.gpt.wpe = nn.Embedding.from_pretrained(self.gpt.wpe.weight[:CONTEXT], freeze=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.gpt(tokens, use_cache=False).last_hidden_state @ self.gpt.wte.weight.T


@cache
def scratch() -> Task:
    # At twice this rate the loss ends lower, but paired runs scatter too much to rank codecs.
    vocabulary, train, validation = rows_of(*([*map(ord, text)] for text in texts()))
    return Task(train, validation, lambda: CharacterModel(len(vocabulary)), 2e-3, 400, 8)


@cache
def fine_tuning() -> Task:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    vocabulary, train, validation = rows_of(*tokenizer([*texts()])["input_ids"])
    return Task(train, validation[::2], lambda: Pretrained(vocabulary), 3e-4, 32, 2)


TASKS: dict[str, Callable[[], Task]] = {
    "scratch": scratch,
    "fine-tuning": fine_tuning,
    "large-batch": lambda: replace(scratch(), rows_per_rank=128, steps=64),
    "many-ranks": lambda: replace(scratch(), ranks=64, steps=64),
}
