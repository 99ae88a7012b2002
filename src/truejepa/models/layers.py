"""Building blocks shared by the encoder, the predictors and the loss heads."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Up to this length, two matrix products beat PyTorch's fused attention kernel on a CPU.
SHORT_SEQUENCE = 256
# A softmax over fewer numbers than a vector register holds is faster across rows than along them.
VECTOR_WIDTH = 32


def has_bfloat16(device: torch.device) -> bool:
    """Whether `device` supports bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def build_mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*layers[:-1])


def initialize_to_zero(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)


def build_position_embedding(*shape: int) -> nn.Parameter:
    # The same scale as the patch embeddings. At the usual 0.02, content dominates position, and a short run
    # spends most of its steps learning positions.
    return nn.Parameter(0.5 * torch.randn(shape))


def compute_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Scaled dot-product attention. `mask` is True where a query may see a key."""
    if query.device.type != "cpu" or query.shape[-2] > SHORT_SEQUENCE:
        return F.scaled_dot_product_attention(query, key, value, mask)
    scores = query @ key.mT * query.shape[-1] ** -0.5
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    if scores.shape[-1] < VECTOR_WIDTH:
        return scores.movedim(-1, 0).softmax(dim=0).movedim(0, -1) @ value
    return scores.softmax(dim=-1) @ value


class Block(nn.Module):
    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = build_mlp(width, 4 * width, width)

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        qkv = self.qkv(self.attention_norm(tokens)).unflatten(-1, (3, self.num_heads, -1))
        # A GPU's attention kernels read strided heads in place, and a CPU's matrix products do not.
        if qkv.is_cpu:
            query, key, value = qkv.permute(2, 0, 3, 1, 4).contiguous()
        else:
            query, key, value = (heads.transpose(1, 2) for heads in qkv.unbind(dim=2))
        tokens = tokens + self.projection(
            compute_attention(query, key, value, mask).transpose(1, 2).flatten(2)
        )
        return tokens + self.mlp(self.mlp_norm(tokens))


class Transformer(nn.Module):
    """Pre-norm blocks. Tokens keep the precision they arrive in, and leave in float32."""

    def __init__(self, width: int, depth: int, num_heads: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, num_heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        for block in self.blocks:
            tokens = block(tokens, mask)
        return self.norm(tokens.float())
