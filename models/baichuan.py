"""Baichuan, which transformers lacks, as Llama with fused attention inputs, a normalised head and, at 13B, ALiBi."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaAttention, apply_rotary_pos_emb, eager_attention_forward

from conf.errors import UserError
from ops.heads import alibi_slopes

_FIRST_VOCABULARY = 64000  # Baichuan 1's, whose head is plain
_WIDTH_OF_13B = 5120


class Config(LlamaConfig):
    model_type = "baichuan"


def parse(config: dict[str, Any]) -> Config:
    """The published configs do not say which positions they use. Only the rotary one states a number of them."""
    if config.get("z_loss_weight"):
        raise UserError("Baichuan's z-loss is not supported. Set model.config.z_loss_weight=0.")
    alibi = "max_position_embeddings" not in config or config["hidden_size"] == _WIDTH_OF_13B
    defaults = {"max_position_embeddings": config.get("model_max_length", 4096), "alibi": alibi}
    return Config(**defaults | {key: value for key, value in config.items() if key not in ("model_type", "auto_map")})


class BaichuanAttention(LlamaAttention):
    def __init__(self, config: Any, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        del self.q_proj, self.k_proj, self.v_proj
        self.W_pack = nn.Linear(config.hidden_size, 3 * config.hidden_size, bias=False)
        self.slopes = alibi_slopes(config.num_attention_heads) if config.alibi else ()

    def forward(
        self, hidden_states: Tensor, position_embeddings: Any, attention_mask: Any, cache: Any = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value = self.W_pack(hidden_states).unflatten(-1, (3, -1, self.head_dim)).permute(2, 0, 3, 1, 4)
        if not self.slopes:
            query, key = apply_rotary_pos_emb(query, key, *position_embeddings)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        if self.slopes and attend is eager_attention_forward:
            bias = torch.tensor(self.slopes)[:, None, None] * torch.arange(key.shape[2])
            attention_mask = bias.to(query) + (0 if attention_mask is None else attention_mask)
        options = {
            "scaling": self.scaling,
            "dropout": self.attention_dropout if self.training else 0,
            "slopes": self.slopes,
        }
        output, weights = attend(self, query, key, value, attention_mask, **options, **kwargs)
        return self.o_proj(output.flatten(2)), weights


class NormalisedHead(nn.Linear):
    @staticmethod
    def effective(weight: Tensor) -> Tensor:
        return F.normalize(weight)

    def forward(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.effective(self.weight))


class BaichuanForCausalLM(LlamaForCausalLM):
    config_class = Config
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = False

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        for index, layer in enumerate(self.model.layers):
            layer.self_attn = BaichuanAttention(config, index)
        if config.vocab_size != _FIRST_VOCABULARY:
            self.lm_head = NormalisedHead(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()


MODEL = BaichuanForCausalLM
