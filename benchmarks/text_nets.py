"""Models for rows of tokens. The command loads them from this file too."""

import torch
from torch import Tensor, nn

from fedrobust.models.tasks import Batch, Classification

BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"


class Transformer(nn.Module):
    """Of the size that pfl's StackOverflow benchmark has, with its embedding as the last layer."""

    def __init__(self, shape: tuple[int, ...], vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, 96)
        nn.init.normal_(self.embedding.weight, std=96**-0.5)  # or the first logits are huge
        self.positions = nn.Parameter(torch.randn(*shape, 96) * 96**-0.5)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(96, 8, 1536, dropout=0.0, batch_first=True) for _ in range(3)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.embedding(tokens) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        for layer in self.layers:
            states = layer(states, mask, is_causal=True)
        return states @ self.embedding.weight.T


class CharacterLstm(nn.Module):
    """The Shakespeare model of LEAF and of Reddi et al."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, 8)
        self.lstm = nn.LSTM(8, 256, num_layers=2, batch_first=True)
        self.out = nn.Linear(256, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.out(self.lstm(self.embedding(tokens))[0])


def lora(outputs: int) -> nn.Module:
    """A pretrained classifier as Hugging Face's libraries return it, with no wrapper."""
    import peft
    import transformers

    classifier = transformers.AutoModelForSequenceClassification
    model = classifier.from_pretrained(BACKBONE, num_labels=outputs)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=8))


def with_mask(tokens: Tensor) -> dict[str, Tensor]:
    """Return a tokenizer's outputs for rows that are padded with 0."""
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


class MaskedTokens(Classification):
    """For the command, since no file that it reads can hold inputs by name."""

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(**with_mask(batch["x"])).logits
