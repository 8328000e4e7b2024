"""Baichuan2 from its definition, with the published tensor names. It shares no code with Upslope or transformers."""

import json
import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn


def _slopes(heads):
    """As in the ALiBi paper's code."""
    if math.log2(heads).is_integer():
        first = 2 ** (-8 / heads)
        return [first ** (index + 1) for index in range(heads)]
    nearest = 2 ** math.floor(math.log2(heads))
    return _slopes(nearest) + _slopes(2 * nearest)[0::2][: heads - nearest]


def _rotated(heads):
    tokens, size = heads.shape[-2:]
    angles = torch.arange(tokens)[:, None] / 10000 ** (torch.arange(0, size, 2) / size)
    first, second = heads.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


def _modules(**children):
    return nn.ModuleDict(children)


class PlainBaichuan(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config = SimpleNamespace(**config)
        width, units = config.hidden_size, config.intermediate_size

        def linear(inputs, outputs):
            return nn.Linear(inputs, outputs, bias=False)

        def layer():
            return _modules(
                self_attn=_modules(W_pack=linear(width, 3 * width), o_proj=linear(width, width)),
                mlp=_modules(
                    gate_proj=linear(width, units), up_proj=linear(width, units), down_proj=linear(units, width)
                ),
                input_layernorm=nn.RMSNorm(width, config.rms_norm_eps),
                post_attention_layernorm=nn.RMSNorm(width, config.rms_norm_eps),
            )

        self.model = _modules(
            embed_tokens=nn.Embedding(config.vocab_size, width, config.pad_token_id),
            layers=nn.ModuleList(layer() for _ in range(config.num_hidden_layers)),
            norm=nn.RMSNorm(width, config.rms_norm_eps),
        )
        self.lm_head = linear(width, config.vocab_size)

    @classmethod
    def read(cls, folder):
        model = cls(json.loads((folder / "config.json").read_text()))
        model.load_state_dict({k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()})
        return model

    def save_pretrained(self, folder):
        save_file(self.state_dict(), folder / "model.safetensors", {"format": "pt"})

    def forward(self, input_ids, labels=None, num_items_in_batch=1, **_):
        hidden, heads = self.model.embed_tokens(input_ids[0]), self.config.num_attention_heads
        distance = torch.arange(len(hidden))[:, None] - torch.arange(len(hidden))
        for layer in self.model.layers:
            packed = layer.self_attn.W_pack(layer.input_layernorm(hidden))
            query, key, value = (part.unflatten(1, (heads, -1)).transpose(0, 1) for part in packed.chunk(3, -1))
            if hasattr(self.config, "max_position_embeddings"):
                scores = _rotated(query) @ _rotated(key).mT / math.sqrt(key.shape[-1])
            else:
                scores = (
                    query @ key.mT / math.sqrt(key.shape[-1]) - torch.tensor(_slopes(heads))[:, None, None] * distance
                )
            attended = scores.masked_fill(distance < 0, -torch.inf).softmax(-1) @ value
            hidden = hidden + layer.self_attn.o_proj(attended.transpose(0, 1).flatten(1))
            normed = layer.post_attention_layernorm(hidden)
            hidden = hidden + layer.mlp.down_proj(F.silu(layer.mlp.gate_proj(normed)) * layer.mlp.up_proj(normed))
        head = self.lm_head.weight / self.lm_head.weight.norm(dim=1, keepdim=True)
        logits = self.model.norm(hidden) @ head.T
        if labels is None:
            return SimpleNamespace(logits=logits[None])
        return SimpleNamespace(loss=F.cross_entropy(logits[:-1], labels[0, 1:], reduction="sum") / num_items_in_batch)
