"""Generation options as the compiled loop takes them: a new number compiles nothing."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxlm.decoding.options import GenerationOptions

_LARGEST = np.iinfo(np.int32).max
RANKED = (64, 256, 2048, _LARGEST)  # how many scores top-k sorts: the fewest that are enough


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Settings:
    """The static fields decide what the loop computes. The others are scalars or token ids."""

    do_sample: bool = dataclasses.field(metadata={"static": True})
    num_beams: int = dataclasses.field(metadata={"static": True})
    ranked: int = dataclasses.field(metadata={"static": True})  # 0 without top-k and top-p
    at_least: int = dataclasses.field(metadata={"static": True})  # candidates of each beam
    temperature: Any
    top_k: Any
    top_p: Any
    repetition_penalty: Any
    ngram_size: Any  # None if n-grams may repeat
    length_penalty: Any
    stops_when_full: Any  # beam search ends as soon as it has num_beams results
    hopes_for_length: Any  # a running beam is judged as if it would reach the length limit
    eos_ids: Any
    forced_bos_ids: Any
    forced_eos_ids: Any

    @classmethod
    def of(cls, options: GenerationOptions) -> "Settings":
        # Enough candidates that a beam goes on even if its best choices all end the text.
        at_least = 1 if options.num_beams == 1 else max(2, 1 + len(options.eos_token_id))
        top_k, ranked = min(options.top_k, _LARGEST), 0
        if options.do_sample and (top_k or options.top_p < 1):
            ranked = next(x for x in RANKED if x >= max(top_k or _LARGEST, at_least))
        ngram_size, forced_bos = options.no_repeat_ngram_size, options.forced_bos_token_id
        return cls(
            do_sample=options.do_sample,
            num_beams=options.num_beams,
            ranked=ranked,
            at_least=at_least,
            temperature=np.float32(options.temperature),
            top_k=np.int32(top_k),
            top_p=np.float32(options.top_p),
            repetition_penalty=np.float32(options.repetition_penalty),
            ngram_size=np.int32(min(ngram_size, _LARGEST)) if ngram_size else None,
            length_penalty=np.float32(options.length_penalty),
            stops_when_full=np.bool_(options.early_stopping is True),
            hopes_for_length=np.bool_(options.early_stopping == "never" and options.length_penalty > 0),
            eos_ids=np.array(options.eos_token_id, np.int32),
            forced_bos_ids=np.array([] if forced_bos is None else [forced_bos], np.int32),
            forced_eos_ids=np.array(options.forced_eos_token_id, np.int32),
        )
