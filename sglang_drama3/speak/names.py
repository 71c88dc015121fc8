"""Recognises what opens a line of a script: a name, a production cue or a chapter heading."""

import re
from collections import Counter
from collections.abc import Collection
from difflib import get_close_matches

from sglang_drama3.speak.work import SpeakError, role_key

_COLON = r"(?!(?<=\d):\d|://)[:：]"  # not that of a time or a URL
_DIRECTION = re.compile(r"[(\[]([^()\[\]]+)[)\]]")
LABEL = re.compile(
    r"(?:(?:[-–—•*>]|\d{1,4}[.)]) )?"  # a list item
    r"(?P<bold>[*_]{0,3})(?P<name>[^:：()\[\]<>\"“”,;!?，。*]{1,40}?)[*_]{0,3} ?"
    rf"(?P<directions>(?:[*_]{{0,3}}{_DIRECTION.pattern}[*_]{{0,3}} ?){{0,3}})"
    rf"{_COLON}(?:(?P=bold) ?| ?)(?P<words>.*)"
)
_EARLY_COLON = re.compile(rf".{{1,40}}?{_COLON}")
# A screenplay's marks for the camera, which tell an actor nothing.
_EXTENSION = re.compile(r"cont['’]?d\.?|continued|more|v\.?o\.?|o\.?[sc]\.?", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*[^\d _#-])[ _#-]{0,2}\d{1,4}")
# `(beat)` between two sentences. One inside a sentence, or with ?, ! or "I", is an aside.
_PARENTHESIS = r"[(（](?:(?!\b(?:I|[Mm]y|[Ww]e|[Yy]ou)\b)[^()（）\[\]?!？！]){1,200}[)）]"
_BETWEEN = re.compile(
    r"(?:^|(?<=[?!…—\]] )|(?<=[.?!…][\"”’] )|(?<=-- )|(?<=\.\.\. )|(?<=[。？！])"
    rf"|(?<=\. )(?!{_PARENTHESIS} ?[a-z,]))"  # not after `U.S.`
    rf"{_PARENTHESIS}(?: ?{_PARENTHESIS})*"
)
_NARROW = str.maketrans("（）", "()")

_NUMBER = (
    r"(?:\d{1,4}[a-z]?|(?-i:[IVXLC]{1,8})|(?:one|two|three|four|five|six|seven|eight|nine|ten"
    r"|eleven|twelve|[a-z]{3,5}teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty(?:[- ][a-z]{3,5})?))"
)
_TITLE = r"(?:(?<=: )|(?-i:(?![a-z ]))).{0,80}"  # in small letters only after a colon
CHAPTER = re.compile(
    rf"(?:chapter|kapitel|chapitre|cap[ií]tulo|capitolo|hoofdstuk|глава) {_NUMBER}"
    rf"(?: ?[.:：–—-] ?.{{0,80}}[^.,;]|(?: ?[.:：–—-] ?| ){_TITLE}(?<![,;]))?"
    # These words also open sentences, so their titles need a separator and end with no full stop.
    rf"|(?:(?:part|book) {_NUMBER}|prologue|epilogue|preface|foreword|afterword)"
    rf"(?: ?[.:：–—-](?: ?{_TITLE}[^.,;])?)?"
    r"|第[\d〇零一二三四五六七八九十百千]{1,6}[章回](?:[ :：].{0,40})?",
    re.IGNORECASE,
)
SCENE = re.compile(rf"(?:act|scene) {_NUMBER}(?:,? scene {_NUMBER})?(?: ?[.:–—-].*)?", re.I)
SLUG = re.compile(r"(?:INT|EXT|EST|INT\.?/EXT|I/E)\. .*")
TRANSITION = re.compile(
    r"[A-Z ]{3,20} TO:|(?:(?:[A-Z]{3,8} )?(?:CUT|DISSOLVE|FADE) TO|FADE (?:IN|UP|OUT))[:.]"
    r"|(?:(?:FADE|CUT) TO BLACK|THE END|END OF [A-Z0-9 ]{3,20}|CURTAIN|BLACKOUT)\.?"
)
_PRODUCTION = {
    "a sound effect": r"s?fx|f/x|sound(?: effects?| fx| cue)?|effects?|foley|atmos|ambi[ae]nce",
    "music": r"music(?: cue)?|mx|grams|jingle",
    "a production note": r"scene|setting|location|lights|lighting|lx|at rise|stage directions?",
}
_CUE_LINE = re.compile(r"\[([\w/ ]{2,20}?) ?(?:[:–—-][^\[\]]*)?\]|([A-Z/ ]{2,20}?)(?: [–—-]|\.) .*")
CAST_LIST = ("characters", "cast", "cast of characters", "dramatis personae")


def production_cue(name: str) -> str | None:
    """What a label such as `SFX` stands for, if it is no character."""
    key = role_key(name)
    for reason, names in _PRODUCTION.items():
        if re.fullmatch(rf"(?:{names})(?: ?#?\d{{1,3}})?", key):
            return reason
    return None


def production_line(line: str) -> str | None:
    """The same for a line with no label, such as `[SFX: Rain]` or `MUSIC - Theme`."""
    found = _CUE_LINE.fullmatch(line)
    return production_cue(found[1] or found[2]) if found else None


def is_name(name: str, cast: Collection[str], uses: Counter[str]) -> bool:
    """Tells `OLD MAN: Go.` from prose such as `He said: go.`"""
    key = role_key(name)
    if key in cast:
        return True
    if (series := _series(key)) and series in {"speaker", *map(_series, cast)}:
        return True
    words = key.split()
    if not words or not key[0].isalpha() or len(words) > 3:
        return False
    return len(words) == 1 or name.isupper() or uses[key] > 1


def may_open_with_name(line: str, cast: Collection[str]) -> bool:
    if _EARLY_COLON.match(line):
        return True
    opening = re.sub(r"^\W+", "", line[:100])
    ends = (word.end() for word in re.finditer(r"\w+", opening))
    capitals = (opening[:end] for end in ends if opening[:end].isupper())
    return role_key(line) in cast or any(role_key(name) in cast for name in capitals)


def cues(directions: str) -> list[str]:
    """`(softly) (V.O.)` as `[softly]`."""
    found = map(str.strip, _DIRECTION.findall(directions))
    return [f"[{cue}]" for cue in found if not _EXTENSION.fullmatch(cue)]


def name_and_cues(label: str) -> tuple[str, list[str]]:
    """Of a label such as `BEN (softly):`."""
    return role_key(_DIRECTION.sub(" ", label)).strip(":：^ "), cues(label)


def with_cues(words: str) -> str:
    """An actor's line, with the directions between its sentences as cues."""
    return _BETWEEN.sub(lambda found: " ".join(cues(found[0].translate(_NARROW))), words)


def check_spelling(roles: dict[str, int], cast: Collection[str]) -> None:
    for role, line in roles.items():
        if role in cast:
            continue
        # `GUARD 2` is no misspelling of `GUARD 1`.
        others = [name for name in cast if not _series(role) or _series(name) != _series(role)]
        if close := get_close_matches(role, others, n=1, cutoff=0.8):
            raise SpeakError(
                f"line {line}: {role.upper()} is not cast, but {close[0].upper()} is. Fix the"
                f" spelling, or add --cast '{role.upper()}=default' if this is someone else"
            )


def _series(role: str) -> str | None:
    """`guard` for `guard 2`, `guard #2` or `guard_02`."""
    numbered = _NUMBERED.fullmatch(role)
    return numbered[1] if numbered else None
