"""Small random transformers models, saved as their real repositories are. Importing this skips without PyTorch."""

import copy
import io
import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import transformers

from tests.helpers import sentences

torch = pytest.importorskip("torch")

SEQ2SEQ = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 1, "max_position_embeddings": 64}
SEQ2SEQ |= {
    f"{side}_{size}": x for side in ("encoder", "decoder") for size, x in [("attention_heads", 2), ("ffn_dim", 24)]
}
T5 = {"d_model": 16, "d_kv": 4, "num_heads": 3, "d_ff": 24, "num_layers": 2, "decoder_start_token_id": 0}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
LLAMA = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "max_position_embeddings": 256}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": None, "bos_token_id": 0}
LLAMA_TYPES = ["llama", "mistral", "qwen2", "qwen3", "smollm3"]
# Uneven sizes, so that no two axes can be mistaken for each other.
UNEVEN = LLAMA | {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 3}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 5, "linear_value_head_dim": 7}
WINDOWS = {"sliding_window": 4, "sliding_window_pattern": 2}
PUBLISHED = {
    "qwen3_5_text": UNEVEN | DELTA | {"head_dim": 16, "linear_conv_kernel_dim": 3, "full_attention_interval": 2},
    "gemma3_text": UNEVEN
    | {"head_dim": 10, "sliding_window": 4, "sliding_window_pattern": 2, "query_pre_attn_scalar": 30},
    "lfm2": UNEVEN | {"full_attn_idxs": [1], "block_multiple_of": 8, "block_ffn_dim_multiplier": 1.5},
    "gpt_neox": {x: y for x, y in UNEVEN.items() if x != "num_key_value_heads"} | {"num_attention_heads": 2},
}
DECODER_TYPES = [*LLAMA_TYPES, *PUBLISHED]
KINDS = ["gpt2", "pegasus", "bart", "t5", "flan-t5"]


def save_random_model(kind, folder, **changes):
    """Returns the model."""
    folder.mkdir(exist_ok=True)
    tokenizer = _pegasus_tokenizer(folder) if kind == "pegasus" else _byte_tokenizer(kind, folder)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    gpt2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64, "bos_token_id": tokenizer.eos_token_id}
    model_type, options = {
        "gpt2": ("gpt2", gpt2),
        "pegasus": ("pegasus", SEQ2SEQ | {"activation_function": "relu", "scale_embedding": True}),
        "bart": (
            "bart",
            SEQ2SEQ | {"pad_token_id": 0, "bos_token_id": 2, "decoder_start_token_id": 1, "forced_eos_token_id": 1},
        ),
        "t5": ("t5", T5),
        "flan-t5": ("t5", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
        **{name: (name, LLAMA) for name in LLAMA_TYPES},
        **{name: (name, options) for name, options in PUBLISHED.items()},
    }[kind]
    torch.manual_seed(0)
    options = copy.deepcopy(ids | options | changes)  # transformers writes into a nested dict
    model = auto_class(kind).from_config(transformers.AutoConfig.for_model(model_type, **options)).eval()
    if kind == "flan-t5":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    with torch.no_grad():
        for name, value in [*model.named_parameters(), *model.named_buffers()]:
            if value.requires_grad or name == "final_logits_bias":
                # T5 does not scale its scores, so its queries are smaller: a sharp softmax magnifies rounding.
                # So do Qwen3.5's norms. At 0.3, PyTorch's own float32 is 1e-4 from its float64.
                is_touchy = name.endswith(".q.weight") or kind == "qwen3_5_text"
                value.add_(torch.randn_like(value) * (0.15 if is_touchy else 0.3))
    if kind == "pegasus":  # a legacy .bin with no position tables
        model.config.save_pretrained(folder)
        model.generation_config.save_pretrained(folder)
        state = {name: value for name, value in model.state_dict().items() if "embed_positions" not in name}
        torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    else:
        model.save_pretrained(folder)
    return model


def auto_class(name):
    is_decoder = any(word in Path(name).name.lower() for word in ("gpt2", "smollm", "pythia", *DECODER_TYPES))
    return transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModelForSeq2SeqLM


def open_strictly(kind, folder):
    model, report = auto_class(kind).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def logits(model, ids, decoder_ids=None):
    more = {} if decoder_ids is None else {"decoder_input_ids": torch.tensor(decoder_ids)}
    with torch.no_grad():
        return model(input_ids=torch.tensor(ids), **more).logits.numpy()


def generate(model, prompts, **options):
    """The new ids of each prompt, decoded alone, up to and including EOS."""
    results, eos = [], model.generation_config.eos_token_id
    for ids in prompts:
        inputs = torch.tensor([ids])
        for row in model.generate(inputs, attention_mask=torch.ones_like(inputs), **options).tolist():
            new = row[1 if model.config.is_encoder_decoder else len(ids) :]
            results.append(new[: new.index(eos) + 1] if eos in new else new)
    return results


def trainer_losses(model, rows, folder, *, batch_size, **arguments):
    """The loss at each step of transformers' Trainer, on rows of equal length in their given order."""
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=batch_size,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        **arguments,
    )

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

        def compute_loss(self, model, inputs, **_):
            # On a CPU, PyTorch's float32 softmax drops a large vocabulary's small terms. Against float64, that makes
            # GPT-2's gradients twenty times less accurate than ours, and can move its curve by more than 1e-3.
            logits, labels = model(**inputs).logits.double(), inputs["labels"]
            if not model.config.is_encoder_decoder:
                logits, labels = logits[:, :-1], labels[:, 1:]
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).float()

    for module in model.modules():
        if "Sinusoidal" in type(module).__name__:  # built frozen, but from_pretrained forgets that
            module.requires_grad_(False)
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name in ("dropout", "activation_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    trainer = InOrder(model, arguments, train_dataset=rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def _byte_tokenizer(kind, folder):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    is_decoder = kind in ("gpt2", *DECODER_TYPES)
    special = ["<|endoftext|>"] if is_decoder else ["<pad>", "</s>", "<s>"]
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(sentences(200), trainer)
    roles = {"eos_token": special[0], "bos_token": special[0]}
    if not is_decoder:
        template = "<s> $A </s>" if kind == "bart" else "$A </s>"
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            template, special_tokens=[("</s>", 1), ("<s>", 2)]
        )
        roles = {"pad_token": "<pad>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)
    tokenizer.save_pretrained(folder)
    return tokenizer


def _pegasus_tokenizer(folder):
    """spiece.model, and no tokenizer.json."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*sentences(200), "A. B. Cats sleep. Dogs bark."]),
        model_writer=model,
        vocab_size=48,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        user_defined_symbols=["<n>"],
        minloglevel=2,
    )
    (folder / "spiece.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 64}))
    return transformers.PegasusTokenizer.from_pretrained(folder)
