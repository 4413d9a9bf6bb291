"""A Hugging Face encoder with an MLP on top."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fpsloss.twotower.config import TowerConfig
from fpsloss.twotower.errors import InputError
from fpsloss.twotower.ragged import Ragged, by_length
from fpsloss.twotower.towers import Mlp

# Texts are encoded in groups of similar length, so that little of the work is padding.
GROUPS = {"cpu": (2048, 0.7)}  # tokens, fill
GPU_GROUPS = 1 << 15, 0.25


class TextEncoder(nn.Module):
    """The mean of the encoder's token vectors, through an MLP."""

    def __init__(self, config: TowerConfig, dim: int, saved: Path | None = None) -> None:
        """`saved` is a folder that `save` wrote. It has no weights: the run holds those."""
        super().__init__()
        try:
            import transformers
        except ModuleNotFoundError:
            raise InputError('a text tower needs: pip install "fpsloss[text]"') from None
        name, auto = saved or config.encoder, transformers.AutoModel
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
            if saved:
                shape = transformers.AutoConfig.from_pretrained(saved, trust_remote_code=False)
                self.encoder = auto.from_config(shape, trust_remote_code=False).float()
            else:
                self.encoder = auto.from_pretrained(name, trust_remote_code=False).float()
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the encoder {name}: {error}") from None
        places = getattr(self.encoder.config, "max_position_embeddings", config.max_tokens)
        self.max_tokens = min(config.max_tokens, self.tokenizer.model_max_length, places)
        self.mlp = Mlp(self.encoder.config.hidden_size, config.hidden, dim)

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        self.encoder.config.save_pretrained(folder)

    def tokenize(self, texts: Sequence[str]) -> Ragged:
        found: Any = self.tokenizer(list(texts), truncation=True, max_length=self.max_tokens)
        tokens = found["input_ids"]
        lengths = torch.tensor(list(map(len, tokens)))
        return Ragged.from_lengths(torch.tensor(list(chain.from_iterable(tokens))), lengths)

    def forward(self, texts: Ragged) -> Tensor:
        device = self.mlp.direct.weight.device
        groups = by_length(texts.lengths(), *GROUPS.get(device.type, GPU_GROUPS))
        # One lookup for all groups, as each would make a gradient the size of the vocabulary.
        words = self.encoder.get_input_embeddings()(texts.values.to(device))
        places, means = Ragged(torch.arange(len(words)), texts.offsets), []
        for group in groups:
            own = places[group].padded().to(device)
            real, inputs = (own >= 0).long(), F.embedding(own.clamp(min=0), words)
            vectors = self.encoder(inputs_embeds=inputs, attention_mask=real).last_hidden_state
            means.append(
                (vectors * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp(min=1)
            )
        out: Tensor = self.mlp(torch.cat(means)[torch.cat(groups).argsort()])
        return out


class TextTower(nn.Module):
    def __init__(self, reader: TextEncoder, texts: Sequence[str]) -> None:
        super().__init__()
        self.reader, self.texts = reader, texts
        self.tokens: Ragged | None = None

    def forward(self, ids: Tensor) -> Tensor:
        if self.tokens is None:
            self.tokens = self.reader.tokenize(self.texts)
        out: Tensor = self.reader(self.tokens[ids.cpu()])
        return out
