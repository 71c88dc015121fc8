"""Whether a stop ends a sentence, as `sentencex` sees it from the words on either side."""

import regex
import sentencex

# With no language given, the script of the word before the stop chooses the abbreviations.
_SCRIPTS = regex.compile(
    r"(?P<ru>\p{Cyrillic})|(?P<el>\p{Greek})|(?P<ar>\p{Arabic})|(?P<hi>\p{Devanagari})"
    r"|(?P<bn>\p{Bengali})|(?P<ta>\p{Tamil})|(?P<te>\p{Telugu})|(?P<kn>\p{Kannada})"
    r"|(?P<ml>\p{Malayalam})|(?P<gu>\p{Gujarati})|(?P<pa>\p{Gurmukhi})"
)
_LATIN_LANGUAGES = "en", "de", "es", "fr", "pt"
_ENGLISH = frozenset(
    {"the", "and", "of", "to", "is", "are", "it", "i", "you", "she", "we", "they", "that", "this"}
    | {"then", "with", "for", "but", "not", "what", "there", "have", "had"}
)
_LAST_WORDS = regex.compile(r"(?r)[\p{L}\p{M}\p{N}.'’\s]*")
# What the library may take for an end: a list's number, a German ordinal, a title before a name
# that is also a word, as in Dr. Who, and abbreviations that it lacks or needs the language for.
_NEVER_LAST = regex.compile(
    r"(?r)(?:^\W*\d{1,3}(?:\.\d{1,2})*|:\s+1"
    r"|\b(?i:(?<!\bI\s)am|de[mnrs]|die|das|im|vom|zu[mr]|beim"
    r"|(?:[dms]?ein|ihr|unser|jed)(?:e[mnrs]?)?)\s\d{1,3}"
    r"|\b(?:Mr|Mrs|Ms|Dr|Prof|Sra|[Ss]ig|[Dd]ott|Avv|Dhr|Mevr|Doç|डॉ|प्रो|ডা|திரு|[دأ])"
    r"|\b(?i:approx|e\.g|i\.e|bzw|ggf|vgl|inkl|evtl|zzgl|vol|bijv|np|např|esim|t\.ex|вул)"
    r"|(?<!\p{Thai})\p{Thai}{1,3})"
)
# What it takes for abbreviations, as of Maine and Oklahoma. Before a capital they are words.
_PLAIN_WORDS = regex.compile("[Nn]o|(?i:ok)|ID|me|may|ill|art|fed|sec|va|ver|mar")


def ends_sentence(before: str, stop: str, word: str, language: str | None) -> bool:
    """`before` ends the sentence so far, and `word` would open the next."""
    # Quotation marks and brackets are left out: the library cuts nothing between a pair of them.
    words = _LAST_WORDS.match(before)[0].split() or ["word"]  # type: ignore[index]
    last = words[-1]
    shortened = last[-1].isdigit() or (len(last) == 1 and last.islower())
    if stop == "." and (_NEVER_LAST.match(before) or (shortened and word.islower())):
        return False
    if (_PLAIN_WORDS.fullmatch(last) and word.istitle()) or ("!" in stop and word[0].isdigit()):
        return True
    text = f"{' '.join(words)}{stop.replace('…', '...')} {word}"
    return all(
        sentencex.segment(code, text)[-1].strip() == word
        for code in _languages(words, word, language)
    )


def _languages(words: list[str], word: str, language: str | None) -> tuple[str, ...]:
    """Those that must agree. A missed end costs a little time, and a wrong one is heard."""
    last = words[-1]
    if language:
        return (language.replace("_", "-").partition("-")[0].lower(),)
    if (script := _SCRIPTS.match(last)) and script.lastgroup:
        return (script.lastgroup,)
    # Others' lists hold plain English words, so they are asked only where there is doubt.
    doubt = last[0].isdigit() or last[0].isupper() or not word[0].isupper()
    if doubt and _ENGLISH.isdisjoint(map(str.lower, [*words, word])):
        return _LATIN_LANGUAGES
    return ("en",)
