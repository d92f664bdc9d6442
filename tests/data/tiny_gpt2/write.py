"""Writes a GPT-2 of random weights in distilgpt2's layout, and the logits that transformers gives.

Run it where torch and transformers 5.27 are installed. The suite depends on neither.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel

FOLDER = Path(__file__).parent
LAYERS, POSITIONS = 3, 16

if __name__ == "__main__":
    torch.manual_seed(0)
    sizes = {"n_layer": LAYERS, "n_positions": POSITIONS, "n_embd": 8, "n_head": 2}
    config = GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **sizes)
    config.save_pretrained(FOLDER)
    model = GPT2LMHeadModel(config).eval().requires_grad_(False)
    for param in model.parameters():
        param += 0.4 * torch.randn_like(param)
    masks = {
        f"transformer.h.{i}.attn.bias": torch.ones(1, 1, POSITIONS, POSITIONS).tril()
        for i in range(LAYERS)
    }
    save_file(dict(model.named_parameters()) | masks, FOLDER / "model.safetensors")

    tokens = torch.randint(256, (2, 6))
    result = model(tokens, labels=tokens)
    expected = {"tokens": tokens.int(), "logits": result.logits, "loss": result.loss}
    save_file(expected, FOLDER / "expected.safetensors")

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(FOLDER / "tokenizer.json"), pretty=False)
