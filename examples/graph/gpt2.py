"""A model in the style of GPT-2, which headrace.LLM does not know, as one kernel: gpt2.py [cpu|cuda].

It has learned positions, LayerNorm, biases and GELU, and its head is tied to its embedding.
"""

import sys

import torch
from torch import nn

import headrace
from headrace import Value

VOCABULARY, TOKENS, WIDTH, HEAD, LAYERS = 200, 24, 64, 32, 2


class Reference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.empty(TOKENS, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, WIDTH // HEAD, 4 * WIDTH, 0.0, "gelu", norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(TOKENS))
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, 1 if "norm" in name and "weight" in name else 0, 0.15)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens) + self.positions
        for layer in self.layers:
            x = layer(x, self.mask)
        return self.norm(x) @ self.embedding.weight.T


class Translation:
    """The reference's forward pass as a graph, whose inputs are the reference's own tensors."""

    def __init__(self, model: Reference) -> None:
        self.graph = graph = headrace.Graph()
        self.arrays: dict[str, torch.Tensor] = {}

        embedding, mask = self.weight(model.embedding.weight), self.weight(model.mask)
        x = graph.gather(embedding, graph.input("tokens", (TOKENS, 1), "i32")) + self.weight(model.positions)
        for layer in model.layers:
            x += self.attention(self.norm(x, layer.norm1), layer.self_attn, mask)
            inner = self.linear(self.norm(x, layer.norm2), layer.linear1.weight, layer.linear1.bias)
            x += self.linear(graph.unary("gelu", inner), layer.linear2.weight, layer.linear2.bias)
        graph.output("logits", graph.linear(self.norm(x, model.norm), embedding))

    def weight(self, array: torch.Tensor) -> Value:
        name = f"weight{len(self.arrays)}"
        self.arrays[name] = array
        return self.graph.input(name, array.shape)

    def linear(self, x: Value, weight: torch.Tensor, bias: torch.Tensor) -> Value:
        return self.graph.linear(x, self.weight(weight)) + self.weight(bias)

    def norm(self, x: Value, norm: nn.LayerNorm) -> Value:
        return self.graph.layer_norm(x, self.weight(norm.weight), self.weight(norm.bias), norm.eps)

    def attention(self, x: Value, attention: nn.MultiheadAttention, mask: Value) -> Value:
        """Each head takes views of its rows of one projection, and of its columns of the other."""
        graph = self.graph
        weights, biases = attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)
        total = self.weight(attention.out_proj.bias)
        for head in (slice(first, first + HEAD) for first in range(0, WIDTH, HEAD)):
            q, k, v = (self.linear(x, w[head], b[head]) for w, b in zip(weights, biases, strict=True))
            shares = graph.softmax(graph.linear(q, k) * HEAD**-0.5 + mask)
            total += graph.linear(graph.matmul(shares, v), self.weight(attention.out_proj.weight[:, head]))
        return total


def main(device: str = "cpu") -> None:
    torch.manual_seed(0)
    model = Reference().to(device)
    translation = Translation(model)
    program = translation.graph.compile(device)
    program.bind(translation.arrays)

    tokens = torch.randint(VOCABULARY, (TOKENS,), dtype=torch.int32, device=device)
    logits = torch.empty(TOKENS, VOCABULARY, device=device)
    program.run({"tokens": tokens, "logits": logits})

    tolerance = 1e-4 if device == "cpu" else 0.05  # a GPU multiplies f32 as tf32
    torch.testing.assert_close(logits, model(tokens), atol=tolerance, rtol=0)
    print(f"the logits agree with PyTorch on {program.device}")


if __name__ == "__main__":
    main(*sys.argv[1:])
