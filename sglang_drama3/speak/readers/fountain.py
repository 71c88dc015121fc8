"""Fountain screenplays. Dialogue is spoken, and action too if NARRATOR is cast."""

import re
from collections.abc import Collection

from screenplain import types
from screenplain.parsers.fountain import parse_lines
from screenplain.richstring import RichString

from sglang_drama3.speak import names
from sglang_drama3.speak.work import NARRATOR, Screenplay, Turn, has_speech, one_line

# The parser would drop these without a word, and the line numbers with them.
_COMMENTS = {"commented out": r"/\*(?:(?!/\*).)*?\*/", "a note": r"\[\[(?:(?!\[\[|\n\n).)*?\]\]"}
_TOKEN = re.compile(r"<\|\w+\|>")
_UNDERSCORE = "\x01"  # in a token, where the parser would see the start of underlining
_BRACKET = "\x02"  # the parser's search for notes takes quadratic time in unclosed ones
_PARENTHETICAL = re.compile(r"(?m)^\([^()]*\)$")
# Action in capitals with a line below it, which the syntax cannot tell from a character.
_NO_NAME = re.compile(r'[!?"“]|: \S|^(?:SUPER|INSERT|TITLE):|\S \S+ (?![JS]R)\S+[.:]$')
_TITLE_KEY = re.compile(r"(?i)(title|credit|authors?|source|draft date|date|contact|copyright):")


def read(text: str, cast: Collection[str], prose: bool) -> Screenplay:
    screenplay = Screenplay()
    source = _source(text, screenplay)
    lines = [line for _, line in source]
    titled = any(map(_TITLE_KEY.match, lines[: [*lines, ""].index("")]))
    parsed = parse_lines(lines if titled else ["", *lines])
    reader = _Reader(screenplay, source, cast, prose)
    if parsed.title_page:
        page = {
            key: " ".join(map(str, parsed.get_rich_attribute(key))) for key in parsed.title_page
        }
        screenplay.title = page.get("Title", "")
        screenplay.author = page.get("Author") or page.get("Authors", "")
        screenplay.skip(source[0][0], "the title page", lines[0])
        reader.at = [*lines, ""].index("")
    by_scene = not any(isinstance(paragraph, types.Section) for paragraph in parsed)
    for paragraph in parsed:
        reader.add(paragraph, by_scene)
    return screenplay


def _source(text: str, screenplay: Screenplay) -> list[tuple[int, str]]:
    """The numbered lines, without comments."""
    for reason, pattern in _COMMENTS.items():
        number, done = 1, 0
        for comment in re.finditer(pattern, text, re.DOTALL):
            number, done = number + text.count("\n", done, comment.start()), comment.start()
            screenplay.skip(number, reason, comment[0].replace("\0", ""))
        text = re.sub(pattern, lambda it: "\0" + "\n\0" * it[0].count("\n"), text, flags=re.DOTALL)
    text = _TOKEN.sub(lambda token: token[0].replace("_", _UNDERSCORE), text)
    source: list[tuple[int, str]] = []
    for number, raw in enumerate(text.split("\n"), 1):
        line = one_line(raw.replace("\0", "")).replace("[[", _BRACKET * 2)
        if line and raw[0].isspace():
            line = f"    {line}"  # the title page's values may be indented
        if raw == "  " and source and source[-1][1]:
            source.append((number, raw))  # Fountain's empty line inside a speech
        elif line or ("\0" not in raw and source):
            above = [line for _, line in source[-2:]]
            is_said = above and above[-1].partition("(")[0].isupper() and not any(above[:-1])
            source.append((number, line))
            if names.SLUG.fullmatch(line.strip()) or (
                names.TRANSITION.fullmatch(line.strip()) and not is_said
            ):
                # With no blank line after it, this would be a character.
                source[-1:] = [(number, ""), (number, line.strip()), (number, "")]
    return source


class _Reader:
    def __init__(
        self,
        screenplay: Screenplay,
        source: list[tuple[int, str]],
        cast: Collection[str],
        prose: bool,
    ) -> None:
        self._screenplay, self._source, self._cast, self._prose = screenplay, source, cast, prose
        self.at = 0  # in `source`

    def add(self, paragraph: object, by_scene: bool) -> None:
        screenplay = self._screenplay
        if isinstance(paragraph, types.DualDialog):
            self._dialogue(paragraph.left)
            self._dialogue(paragraph.right)
        elif isinstance(paragraph, types.Dialog):
            self._dialogue(paragraph)
        elif isinstance(paragraph, types.Section):
            if paragraph.level == 1 or not screenplay.chapters:
                screenplay.open_chapter(str(paragraph.text))
            screenplay.skip(self._find([paragraph.text]), "a section", str(paragraph.text))
        elif isinstance(paragraph, types.Slug):
            if by_scene:
                screenplay.open_chapter(str(paragraph.line))
            screenplay.skip(self._find(paragraph.lines), "a scene heading", str(paragraph.line))
        elif isinstance(paragraph, types.Transition):
            screenplay.skip(self._find(paragraph.lines), "a transition", str(paragraph.line))
        elif isinstance(paragraph, types.Action):
            self._action(self._find(paragraph.lines), _plain(paragraph.lines))

    def _action(self, number: int, words: str) -> None:
        if names.TRANSITION.fullmatch(words):
            self._screenplay.skip(number, "a transition", words)
        elif words.startswith("="):
            self._screenplay.skip(number, "a synopsis", words)
        elif NARRATOR in self._cast and has_speech(words):
            self._screenplay.turns.append(Turn(NARRATOR, words, number))
        else:
            self._screenplay.skip(number, "action; cast NARRATOR to have it read", words)

    def _dialogue(self, dialogue: types.Dialog) -> None:
        lines = [line for _, line in dialogue.blocks]
        number = self._find([dialogue.character, *lines])
        role, words = names.name_and_cues(str(dialogue.character))
        if role not in self._cast and (reason := names.production_cue(role.partition(":")[0])):
            self._screenplay.skip(number, reason, _plain([dialogue.character, *lines]))
            return
        forced = self._source[self.at - len(lines) - 1][1].lstrip().startswith("@")
        name = str(dialogue.character).partition("(")[0].strip()
        if role not in self._cast and not forced and _NO_NAME.search(name):
            self._action(number, _plain([dialogue.character, *lines]))
            return
        speech = "\n".join(_plain([line]).removeprefix("~") for line in lines)
        speech = _PARENTHETICAL.sub(lambda found: " ".join(names.cues(found[0])), speech)
        spoken = one_line(names.with_cues(one_line(" ".join([*words, speech]))))
        if has_speech(spoken):
            self._screenplay.turns.append(Turn(NARRATOR if self._prose else role, spoken, number))
        else:
            self._screenplay.skip(number, "no words", f"{role.upper()}: {spoken}")

    def _find(self, lines: list[RichString]) -> int:
        """The line number of the next paragraph, since the parser keeps none."""
        letters = _letters(str(lines[0]))
        for at in range(self.at, len(self._source)):
            number, line = self._source[at]
            if line and letters in _letters(line):
                self.at = at + len(lines)
                return number
        return self._source[-1][0]


def _plain(lines: list[RichString]) -> str:
    return one_line(" ".join(map(str, lines))).replace(_UNDERSCORE, "_").replace(_BRACKET, "[")


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.upper()))
