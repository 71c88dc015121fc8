"""Gives each role one voice, as a reference that every one of its lines hears."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from sglang_drama3.prompt.text import speaker_tag
from sglang_drama3.script.splitter import byte_length, split_script
from sglang_drama3.speak.casting import UNCAST, Cast, ClipFile, Description, Source, reference
from sglang_drama3.speak.client import Server, TakeError
from sglang_drama3.speak.console import say
from sglang_drama3.speak.dispatch import Dispatcher
from sglang_drama3.speak.kept import Kept, derived_seed, digest
from sglang_drama3.speak.work import NARRATOR, Screenplay, SpeakError, heard, role_key

# Some 5 to 15 s of speech: enough to hold a voice, and short enough to keep prompts cheap.
_AUDITION_BYTES = (80, 200)
_PLAIN_WORDS = "The morning was clear, and we walked down to the water to watch the boats come in."


@dataclass(slots=True)
class Actor:
    role: str
    source: Source
    label: str  # for the user
    key: str = ""  # changes whenever the voice does; empty until there is a voice
    reference: dict[str, Any] = field(default_factory=dict)
    kept_as: str = ""  # the name of its files, if the voice is made here
    number: int = 0  # of the role's latest audition
    error: str = ""

    def adopt(self, voice: dict[str, Any]) -> None:
        self.reference = {"text": voice["text"], "vq_codes": voice["vq_codes"]}
        self.key, self.number = digest(self.reference), voice["number"]


def choose_actors(
    screenplay: Screenplay, cast: Cast, server: Server | None, kept: Kept
) -> dict[str, Actor]:
    """Makes no request. Voices that are still to be made have no `key`."""
    actors = {role: _choose(role, cast.get(role), server, kept) for role in screenplay.roles}
    reader = actors.get(NARRATOR) or (len(actors) == 1 and next(iter(actors.values())))
    if reader and reader.source == UNCAST and not reader.key and server and server.default_voice:
        label, key = "the server's default voice", digest(UNCAST, server.default_voice)
        actors[reader.role] = Actor(reader.role, UNCAST, label, key, {"voice": UNCAST})
    return actors


def recast(actors: dict[str, Actor], names: Collection[str]) -> None:
    for name in names:
        actor = actors.get(role_key(name))
        if actor is None:
            raise SpeakError(f"--recast {name}: nobody of that name has a line")
        if not actor.kept_as:
            raise SpeakError(f"--recast {name}: this role has {actor.label}; change its --cast")
        actor.key = ""


def _choose(role: str, source: Source | None, server: Server | None, kept: Kept) -> Actor:
    if isinstance(source, ClipFile):
        key = digest(hashlib.sha256(source.path.read_bytes()).hexdigest(), source.transcript)
        return Actor(role, source, f"the clip {source.path}", key)
    actor = _made_here(role, source or UNCAST, server.model if server else "")
    if voice := kept.voice(actor.kept_as):
        actor.adopt(voice)
    # A role that has been heard in an invented voice keeps it, whatever is stored later.
    if isinstance(source, Description) or (source is None and actor.key):
        return actor
    name = role_key(source or role)
    if server and name != UNCAST and (stored := server.voices.get(name)):
        label = f"the stored voice {stored[0]}"
        return Actor(role, stored[0], label, digest(name, stored[1]), {"voice": stored[0]})
    if source is None and server is None:
        actor.label = "a stored voice of that name, or else an invented one"
    return actor


def _made_here(role: str, source: Description | str, model: str) -> Actor:
    if isinstance(source, Description):
        label, origin = f"a voice described as: {source.words}", [source.words]
    elif role_key(source) == UNCAST:
        label, origin, source = "an invented voice", [], UNCAST
    else:  # a name such as alloy, which the server knows but may not hold steady
        label, origin = f"the server's voice {source}", ["voice", role_key(source)]
    readable = re.sub(r"\W+", "-", role)[:40]
    return Actor(role, source, label, kept_as=f"{readable}-{digest(role, origin, model)[:8]}")


class Auditions:
    """Makes the voices that are missing."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        kept: Kept,
        screenplay: Screenplay,
        server: Server,
        fields: dict[str, Any],
    ) -> None:
        """`fields` are the `seed` of the work, and request fields that suit a reference."""
        self._dispatcher, self._kept, self._fields = dispatcher, kept, fields
        self._turns, self._server = screenplay.turns, server
        self._lines: dict[str, list[int]] = {}
        for index, turn in enumerate(self._turns):
            self._lines.setdefault(turn.role, []).append(index)

    async def hold(self, actor: Actor) -> None:
        try:
            await self._hold(actor)
        except TakeError as error:
            actor.error = f"{actor.role.upper()} got no voice: {error}"

    async def encode(self, actor: Actor) -> None:
        """Codes are small, so a router spreads them over its workers, as it does not a clip."""
        assert isinstance(actor.source, ClipFile)
        clip, client = reference(actor.source, 0), self._dispatcher.client
        try:
            codes = await self._dispatcher.persist(lambda: client.encode(clip, actor.role))
            actor.reference = {"text": clip["text"], "vq_codes": codes}
        except TakeError as error:
            actor.error = f"{actor.source.path} could not be encoded: {error}"

    async def _hold(self, actor: Actor) -> None:
        body, tag = self._fields | {"split_text": False}, ""
        if isinstance(actor.source, Description):
            body["voice_description"] = actor.source.words
        elif actor.source != UNCAST:
            body["references"] = [{"voice": actor.source}]
        elif self._server.default_voice:  # which speaker 0 would get
            tag = speaker_tag(1)
        number, path = actor.number + 1, self._kept.take_path(actor.kept_as)
        own_words = self._text(actor.role)
        # Words that the model cannot say must cost their line, and not the whole role.
        for attempt, text in enumerate((own_words, own_words, _PLAIN_WORDS)):
            seed = derived_seed(self._fields["seed"], actor.role, number, attempt)
            try:
                request = body | {"input": tag + text, "seed": seed}
                take, codes = await self._dispatcher.record(request, actor.role, path)
            except TakeError:
                if text is _PLAIN_WORDS:
                    raise
                continue
            if not take.cut or "max_new_tokens" in body:
                break
        if take.cut:
            name = actor.role.upper()
            say(f"warning: the audition of {name} was cut off; if the voice is poor, --recast it")
        voice = {"number": number, "text": text, "vq_codes": codes}
        self._kept.keep_voice(actor.kept_as, voice, take)
        actor.adopt(voice)

    def _text(self, role: str) -> str:
        """The role's own words, so in its language, and others' if it has too few."""
        own, (least, most) = self._lines[role], _AUDITION_BYTES
        others = (at for at in range(len(self._turns)) if self._turns[at].role != role)
        text = ""
        for turn in (self._turns[at] for at in chain(own, others)):
            if not turn.heading and (words := heard(turn.words)):
                text = f"{text} {split_script(words[: 4 * most], most - least, 1)[0]}".strip()
            if byte_length(text) >= least:
                break
        return text or self._turns[own[0]].words
