"""Checkpoints of the tiny and recursive PyTorch scripts, made by reference models written here in plain PyTorch."""

import json

import jax
import numpy as np
import pytest
import transformers

import jaxlm
from jaxlm import convert
from jaxlm.data.batch import Piece, Shape, collate
from jaxlm.models.params import Blueprint, params_of
from jaxlm.objectives.base import score
from jaxlm.objectives.next_token import NextToken
from tests import oracles
from tests.helpers import char_tokenizer
from tests.oracles import torch

F, WIDTH, HEADS = torch.nn.functional, 16, 2


class Weights(dict):
    """A state dict that draws each layer's weights when it is first used."""

    eps = 1e-5

    def get_or_draw(self, name, *shape, mean=0.0):
        return self.setdefault(name, mean + 0.4 * torch.randn(*shape))

    def linear(self, name, x, size):
        return F.linear(
            x, self.get_or_draw(f"{name}.weight", size, x.shape[-1]), self.get_or_draw(f"{name}.bias", size)
        )

    def norm(self, name, x):
        scale, shift = self.get_or_draw(f"{name}.weight", WIDTH, mean=1.0), self.get_or_draw(f"{name}.bias", WIDTH)
        return F.layer_norm(x, [WIDTH], scale, shift, self.eps)


def attend(q, k, v, rotary=False):
    q, k, v = (x.unflatten(-1, (HEADS, -1)).transpose(1, 2) for x in (q, k, v))
    if rotary:
        size = q.shape[-1]
        turn = torch.polar(
            torch.ones(1), torch.outer(torch.arange(q.shape[2]), 1e4 ** (-torch.arange(0, size, 2) / size))
        )
        q, k = (torch.cat([(z := torch.complex(*x.chunk(2, -1)) * turn).real, z.imag], -1) for x in (q, k))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def tiny(w, ids, vocab):
    x = w.get_or_draw("token_embedding.weight", vocab, WIDTH)[ids]
    x = x + w.get_or_draw("position_embedding.weight", 12, WIDTH)[: ids.shape[1]]
    for name in ("blocks.0", "blocks.1"):
        w[f"{name}.attn.causal_mask"] = torch.ones(12, 12, dtype=torch.bool).tril()
        qkv = w.linear(f"{name}.attn.qkv", w.norm(f"{name}.ln_1", x), 3 * WIDTH)
        x = x + w.linear(f"{name}.attn.proj", attend(*qkv.chunk(3, -1)), WIDTH)
        inner = F.gelu(w.linear(f"{name}.ffwd.net.0", w.norm(f"{name}.ln_2", x), 4 * WIDTH))
        x = x + w.linear(f"{name}.ffwd.net.2", inner, WIDTH)
    return w.linear("lm_head", w.norm("ln_f", x), vocab)


def recursive(w, ids, vocab, depths=(1, 3, 5)):
    """One row's logits, and its router's."""

    def block(name, x):
        y = w.norm(f"{name}.ln1", x)
        qkv = (w.linear(f"{name}.attention.{part}_proj", y, WIDTH) for part in "qkv")
        x = x + w.linear(f"{name}.attention.out_proj", attend(*qkv, rotary=True), WIDTH)
        inner = F.gelu(w.linear(f"{name}.feed_forward.fc1", w.norm(f"{name}.ln2", x), 24))
        return x + w.linear(f"{name}.feed_forward.fc2", inner, WIDTH)

    table = w["language_model_head.weight"] = w.get_or_draw("embedding_layer.weight", vocab, WIDTH)
    x = block("base_transformer.1", block("base_transformer.0", table[ids]))
    pooled = w.linear("router.pooler", x.mean(1), WIDTH).tanh()
    choice = w.linear("router.classifier.3", F.gelu(w.linear("router.classifier.0", pooled, WIDTH // 2)), 3)
    for _ in range(depths[choice.argmax()]):
        x = block("recursion_layer.transformer_block", x)
    return w.norm("final_layer_norm", x) @ table.T, choice


@pytest.mark.parametrize("kind", [None, "bpe"])
def test_a_tiny_checkpoint_opens_with_its_tokenizer_and_converts_for_transformers(kind, tmp_path):
    merges = [["a", " "], ["b", "a "], ["b", "b"], ["ba ", "a"]] if kind else []
    itos = [*" abc", *("".join(pair) for pair in merges)]
    tokenizer = {"stoi": {x: i for i, x in enumerate(itos)}, "itos": dict(enumerate(itos))}
    tokenizer |= {"type": kind, "merges": merges} if kind else {}
    text = "bba ac bbb a"
    pieces = ["b", "ba a", "c", " ", "bb", "b", " ", "a"] if kind else list(text)
    ids = [[itos.index(piece) for piece in pieces]]
    torch.manual_seed(0)
    expected = tiny(state := Weights(), torch.tensor(ids), len(itos)).numpy()
    config = {"vocab_size": len(itos), "block_size": 12, "n_layer": 2, "n_head": HEADS, "n_embd": WIDTH, "dropout": 0.1}
    torch.save({"model_config": config, "model_state": dict(state), "tokenizer": tokenizer}, tmp_path / "tiny.pt")

    lm = jaxlm.load(tmp_path / "tiny.pt")
    np.testing.assert_allclose(lm.logits(ids), expected, atol=1e-4)
    assert convert.main([f"--model={tmp_path / 'tiny.pt'}", f"--output={tmp_path / 'out'}"]) == 0
    np.testing.assert_allclose(
        oracles.logits(oracles.open_strictly("gpt2", tmp_path / "out"), ids), expected, atol=1e-4
    )
    for opened in (lm.tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path / "out")):
        assert opened([text]).input_ids == ids
        assert opened.decode(ids[0]) == text


def test_a_recursive_checkpoint_gives_the_reference_logits_and_loss(tmp_path):
    torch.manual_seed(3)
    state, vocab = Weights(), char_tokenizer().size
    rows = [torch.randint(vocab, (1, length)) for length in (4, 5, 7, 9, 12, 3, 6, 8)]
    outputs = [recursive(state, row[:, :-1], vocab) for row in rows]
    assert len({int(choice.argmax()) for _, choice in outputs}) > 1
    config = {"embedding_dim": WIDTH, "num_layers": 2, "num_attention_heads": HEADS, "intermediate_size": 24}
    config |= {"max_position_embeddings": 16, "vocab_size": vocab, "use_adaptive_stopping": True}
    config |= {"simple_recursion_steps": 1, "medium_recursion_steps": 3, "complex_recursion_steps": 5}
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save(dict(state), tmp_path / "pytorch_model.bin")
    char_tokenizer().save(tmp_path)

    lm = jaxlm.load(tmp_path)
    np.testing.assert_allclose(lm.logits(rows[4][:, :-1].numpy()), outputs[4][0], atol=1e-4)
    losses = [F.cross_entropy(logits[0], row[0, 1:], reduction="none") for (logits, _), row in zip(outputs, rows)]
    targets = [int(loss.mean().exp() >= 20) + int(loss.mean().exp() >= 50) for loss in losses]
    router = F.cross_entropy(torch.cat([choice for _, choice in outputs]), torch.tensor(targets), reduction="sum")
    batch = collate([[Piece(row[0, :-1].numpy(), row[0, 1:].numpy())] for row in rows], (9,), Shape(12))
    blueprint = Blueprint(type(lm.model), lm.model.config)
    scored = jax.jit(score, static_argnums=(0, 1, 4))(NextToken(), blueprint, params_of(lm.model), batch, "float32")
    assert len(set(targets)) > 1
    np.testing.assert_allclose(scored.terms["targets"], torch.cat(losses).sum(), rtol=1e-5)
    np.testing.assert_allclose(scored.terms["rows"], 0.1 * router, rtol=1e-5)


@pytest.mark.parametrize("depths", [(2, 6, 8), (4, 0, 2)])
def test_a_recursive_checkpoint_keeps_its_depths_and_its_epsilon(depths, tmp_path, capsys):
    torch.manual_seed(3)
    state, vocab = Weights(), char_tokenizer().size
    state.eps = 0.05
    rows = torch.randint(vocab, (24, 1, 4))
    logits, choices = zip(*(recursive(state, row, vocab, depths) for row in rows))
    assert len({int(choice.argmax()) for choice in choices}) > 1
    config = {"embedding_dim": WIDTH, "num_layers": 2, "num_attention_heads": HEADS, "intermediate_size": 24}
    config |= {"vocab_size": vocab, "layer_norm_eps": 0.05, "max_recursion_steps": 3, "rope_theta": 500}
    config |= {f"{name}_recursion_steps": depth for name, depth in zip(("simple", "medium", "complex"), depths)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save({f"module.{name}": value for name, value in state.items()}, tmp_path / "pytorch_model.bin")
    char_tokenizer().save(tmp_path)

    lm = jaxlm.load(tmp_path)
    assert "does not apply rope_theta=500." in capsys.readouterr().err
    np.testing.assert_allclose(lm.logits(rows[:, 0].numpy()), torch.cat(logits), atol=1e-4)
    lm.save(tmp_path / "out")
    assert jaxlm.load(tmp_path / "out").model.config == lm.model.config
