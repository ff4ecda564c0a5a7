"""Generation options, with transformers' names, meanings and defaults."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from jaxlm.errors import require
from jaxlm.util import schema
from jaxlm.util.console import log
from jaxlm.util.markers import COUNT, NOT_NEGATIVE, POSITIVE, SEED, Range

DEFAULT_NEW_TOKENS = 20
MAX_TOKENS = 10**7  # room for all of them is made at the start
# Options of transformers that change the output and are not implemented, with the values that turn them off.
_UNSUPPORTED = {
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "min_p"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "force_words_ids", "constraints", "max_time"), None),
    **dict.fromkeys(("top_h", "dola_layers", "watermarking_config"), None),
    **dict.fromkeys(("renormalize_logits", "token_healing"), False),
    **dict.fromkeys(("typical_p", "num_beam_groups", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
}


Length = Annotated[int | None, Range(at_least=0, at_most=MAX_TOKENS)]
Size = Annotated[int | None, COUNT]
Ids = tuple[int, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    max_new_tokens: Annotated[Length, "The most tokens to add. Wins over max_length."] = None
    min_new_tokens: Annotated[Length, "EOS is held back until this many are added. Wins over min_length."] = None
    max_length: Annotated[
        int | None,
        "The most tokens, the prompt or the decoder's start token included.",
        Range(at_least=1, at_most=MAX_TOKENS),
    ] = None
    min_length: Annotated[
        int,
        "EOS is held back until there are this many, counted as for max_length.",
        Range(at_least=0, at_most=MAX_TOKENS),
    ] = 0
    do_sample: Annotated[bool, "Draw each token at random, instead of taking the likeliest."] = False
    temperature: Annotated[float, "Divides the logits when sampling.", NOT_NEGATIVE] = 1.0
    top_k: Annotated[int, "Sample among this many of the likeliest tokens. 0 means all.", NOT_NEGATIVE] = 50
    top_p: Annotated[
        float,
        "Sample among the likeliest tokens that together have this probability.",
        Range(at_least=0, at_most=1),
    ] = 1.0
    repetition_penalty: Annotated[float, "Above 1, makes tokens that have appeared less likely.", POSITIVE] = 1.0
    no_repeat_ngram_size: Annotated[int, "No run of this many tokens appears twice. 0 turns it off.", NOT_NEGATIVE] = 0
    num_beams: Annotated[int, "Above 1, beam search.", COUNT] = 1
    length_penalty: Annotated[float, "A finished beam's score is divided by its length to this power."] = 1.0
    early_stopping: Annotated[
        bool | Literal["never"], "End when num_beams have finished (true), or none is likely to do better (false)."
    ] = False
    num_return_sequences: Annotated[int, "Results for each prompt, one after the other.", COUNT] = 1
    stop_strings: Annotated[tuple[str, ...], "Stop after the token that completes one of these."] = ()
    eos_token_id: Annotated[Ids, "Tokens that end a text."] = ()
    forced_bos_token_id: Annotated[int | None, "The token that must follow the decoder's start token."] = None
    forced_eos_token_id: Annotated[Ids, "Tokens of which one must be the last, at the length limit."] = ()
    seq_len: Annotated[Size, "An encoder-decoder's source is cut to this. By default, as in training."] = None
    seed: Annotated[int | None, "Makes sampling repeatable.", SEED] = None
    use_cache: Annotated[bool, "Keep the model's state. If false, the text is read again for each token."] = True
    batch_size: Annotated[int, "Prompts decoded together. It does not change the results.", COUNT] = 8

    def __post_init__(self) -> None:
        if self.do_sample:
            require(self.temperature, "temperature must be above 0. For greedy, set do_sample=false.")
        require(all(self.stop_strings), "stop_strings holds an empty string.")
        count = self.num_return_sequences
        require(
            count <= self.num_beams or (self.do_sample and self.num_beams == 1),
            f"num_return_sequences={count} needs do_sample, or num_beams of at least that.",
        )

    @classmethod
    def resolve(cls, defaults: Mapping[str, Any], asked: Mapping[str, Any]) -> "GenerationOptions":
        """The options asked for, over a model's own generation config. None turns an option off."""
        for name, off in _UNSUPPORTED.items():
            if defaults.get(name) not in (None, off):
                log.warning(f"The model's generation config sets {name}, which jaxlm does not apply.")
        known = schema.options_of(cls)
        values = {name: value for name, value in defaults.items() if name in known and name != "use_cache"}
        for bound in ("max", "min"):
            if asked.get(f"{bound}_length") is not None:
                values.pop(f"{bound}_new_tokens", None)
        values = {x: value for x, value in (values | dict(asked)).items() if value is not None or x not in known}
        if "top_k" in asked and asked["top_k"] is None:
            values["top_k"] = 0
        if isinstance(values.get("stop_strings"), str):  # one string, whatever commas it holds
            values["stop_strings"] = [values["stop_strings"]]
        options = schema.build(cls, values)
        if not options.do_sample and (idle := [x for x in ("temperature", "top_k", "top_p") if asked.get(x)]):
            log.warning(f"Without do_sample, decoding is not random and ignores {' and '.join(idle)}.")
        return options

    def new_token_range(self, prompt_length: int) -> tuple[int, int]:
        """The fewest and the most tokens to add to a prompt."""
        fewest = self.min_length - prompt_length if self.min_new_tokens is None else self.min_new_tokens
        if self.max_new_tokens is not None or self.max_length is None:
            return fewest, DEFAULT_NEW_TOKENS if self.max_new_tokens is None else self.max_new_tokens
        require(
            prompt_length < self.max_length,
            f"A prompt has {prompt_length} tokens, and max_length is {self.max_length}. Set max_new_tokens.",
        )
        return fewest, self.max_length - prompt_length
