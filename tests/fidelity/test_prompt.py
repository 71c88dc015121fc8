"""Our prompts against those of SGLang-Omni's built-in backend, which has no earlier takes."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers

from sglang_drama3.errors import RequestError
from sglang_drama3.model.config import ModelConfig
from sglang_drama3.prompt.builder import Clip, PromptBuilder

pytestmark = pytest.mark.slow  # the library takes long to import

WORDS = [
    " ",
    "\n",
    "\u3000",
    "\x1c",
    "Hi.",
    "[sighs]",
    "ñ",
    "好",
    "<|speaker:0|>",
    "<|speaker:15|>",
]
REFUSED = ["<|speaker:16|>", "<|speaker:01|>", "<|speaker", "<|im_end|>", "<|semantic:3|>"]
texts = st.lists(st.sampled_from(4 * WORDS + REFUSED), max_size=4).map("".join)


def test_the_rows_and_the_refusals_are_theirs(checkpoint):
    from sglang_omni.models.fishaudio_drama3.prompt import ReferencePart, build_prompt_rows

    config = ModelConfig.load(checkpoint)
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    # The real tokenizer merges across any seam. This one has no merges, so it marks the seams.
    tokenizer.normalizer = normalizers.Prepend("^")
    builder = PromptBuilder(tokenizer, config)
    sizes = {"num_codebooks": config.codebooks, "codebook_size": config.codebook_size}

    @settings(max_examples=300, derandomize=True, deadline=None)
    @given(texts, st.lists(st.tuples(texts, st.integers(1, 4)), max_size=3))
    def compare(text, references):
        rng = np.random.default_rng(0)
        clips = [
            Clip(words, rng.integers(config.codebook_size, size=(config.codebooks, frames)))
            for words, frames in references
        ]
        parts = [ReferencePart(transcript=c.text, audio_codes=torch.tensor(c.codes)) for c in clips]
        try:
            theirs = build_prompt_rows(text, parts, tokenizer, **sizes)
        except ValueError:
            with pytest.raises(RequestError):
                builder.build(text, clips)
        else:
            assert builder.build(text, clips).rows.tolist() == theirs.tolist()

    compare()
