"""Random texts, and ways to feed them to a splitter."""

from sglang_drama3.script.sentences import SentenceSplitter

ATOMS = [
    *"<>[]|/.,!:。，\n  a3é山🎭-_\"'«»“”()*#`\\&;?…—\u0301\u200d",
    *("<soft>", "</soft>", "<a>", "</a>", "<|x|>", "<|phoneme_start|>", "<|phoneme_end|>"),
    *("word ", "Word", "3.14", ". ", "\n\n", "Mr. ", "[cue]", "[audio tokens: 4]", "http://"),
    *("1. ", "- ", "```", "**", "]("),
]
HOSTILE = ["<a>x", "<a", "[", "<|", "</a>", "a-", ".", "1.", " ", "山", "\u0301", "[a](", "`a"]
_WORDS = ["mill", "Dr. Hale", "3.50", "“so”", "[sad] oh", "<soft>no. No</soft>", "山", "नदी", "é"]
_GAPS = [" ", " ", " ", ", ", ". ", "? ", "。", "\n", "\n\n", " — "]


def noise(rng, atoms=ATOMS):
    return "".join(rng.choices(atoms, k=rng.randint(1, 50)))


def prose(rng):
    return "".join(rng.choice(_WORDS) + rng.choice(_GAPS) for _ in range(rng.randint(1, 25)))


def sentences_of(text, step, max_bytes=300, **options):
    """`step` is the length of the fragments, or a `Random` that draws each."""
    splitter, sentences, at = SentenceSplitter(max_bytes, **options), [], 0
    while at < len(text):
        length = step if isinstance(step, int) else step.choice([1, 1, 2, 5, 20])
        sentences += splitter.feed(text[at : at + length])
        at += length
    return sentences + splitter.flush()
