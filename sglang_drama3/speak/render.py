"""Brings the kept takes up to date with the script, asking the server only for what is missing."""

import argparse
import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from sglang_drama3.script.length import expected_frames
from sglang_drama3.speak.actors import Actor, Auditions, choose_actors, recast
from sglang_drama3.speak.casting import Cast
from sglang_drama3.speak.client import Client, TakeError, UnavailableError, connect
from sglang_drama3.speak.console import counted, progress, say
from sglang_drama3.speak.dispatch import JOBS_PER_WORKER, MAX_DEFAULT_JOBS, Dispatcher
from sglang_drama3.speak.kept import Kept, digest
from sglang_drama3.speak.lines import Line, Part, add_retake, choose_take, find, plan, recognise
from sglang_drama3.speak.options import DEFAULT_URL, request_fields
from sglang_drama3.speak.work import Screenplay

# A reference is the model's own sound, whatever is done to the lines afterwards.
_AUDITION_FIELDS = ("language", "max_new_tokens", "temperature")
_READERS = 4
# Each of these moves on by a step whenever it is applied.
_STEPS = ("recast", "use_take", "retake", "retake_cut", "direction")


class Production:
    """One run over a work. `rendered` counts the lines that it had to ask for."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        screenplay: Screenplay,
        lines: list[Line],
        cast: Cast,
        kept: Kept,
    ) -> None:
        self._arguments, self._screenplay, self._lines = arguments, screenplay, lines
        self._cast, self._kept, self._fields = cast, kept, request_fields(arguments)
        self._absent: UnavailableError | None = None
        self._dispatcher: Dispatcher | None = None
        self.state = kept.state()
        self.script = kept.relative(arguments.script)
        recognise(lines, self.state, self.script)
        steps = [getattr(arguments, name) for name in _STEPS]
        run = digest(steps, arguments.seed, self.state.scripts[self.script])
        self._resumed, self.state.unfinished = self.state.unfinished == run, run
        self._retake_seed: int | None = None
        self.actors: dict[str, Actor] = {}
        self.rendered = 0

    @property
    def facts(self) -> dict[str, Any]:
        """For the manifest."""
        voices = {role.upper(): actor.label for role, actor in self.actors.items()}
        model = self.state.server and self.state.server.model
        return {"model": model, "seed": self.state.seed, "voices": voices}

    async def run(self) -> None:
        task, arguments = asyncio.current_task(), self._arguments
        assert task
        with suppress(RuntimeError):  # only the main thread of a Unix process can
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        async with connect(arguments.url or DEFAULT_URL, arguments.api_key) as client:
            await self.meet(client)
            self.decide()
            await self._audition(client)
            if arguments.retake_cut and not self._resumed:
                self.look_up()
                self._retake([line for line in self._lines if line.cut])
            missing = self.look_up()
            if missing and self._absent:
                raise self._absent
            self._kept.keep_state(self.state)
            await self._render(client, missing)
        if self._absent:
            say("note: no server answers, so stored voices are taken to be unchanged")

    async def meet(self, client: Client) -> None:
        """A run that only joins kept takes can do without a server."""
        before = self.state.server
        try:
            self.state.server = now = await client.server()
        except UnavailableError as error:
            if before is None:
                raise
            self._absent = error
            return
        if before and before.model != now.model:
            say(
                f"note: the model is {now.model}, so takes and voices of {before.model} stay unused"
            )

    def decide(self) -> None:
        """Applies the options that choose voices and takes, unless an interrupted run has."""
        arguments, state, lines = self._arguments, self.state, self._lines
        self.actors = choose_actors(self._screenplay, self._cast, state.server, self._kept)
        if self._resumed:
            return
        recast(self.actors, arguments.recast)
        # Beside a retake a new seed is for that line, and must not cost the rest of the work.
        if state.seed is None:
            state.seed = arguments.seed or 0
        elif arguments.seed not in (None, state.seed):
            if arguments.retake or arguments.retake_cut:
                self._retake_seed = arguments.seed
            else:
                state.seed = arguments.seed
        for wanted, number in arguments.use_take:
            line = find(lines, wanted, "--use-take")
            say(f"{line.name}: take {choose_take(state, line, number)}")
        self._retake([find(lines, wanted, "--retake") for wanted in arguments.retake])

    def look_up(self) -> list[Part]:
        """Plans the lines, checks their kept takes, and returns the parts that have none."""
        plan(self._lines, self.actors, self.state, self._fields)
        parts = [part for line in self._lines for part in line.parts]
        with ThreadPoolExecutor(_READERS) as pool:
            takes = pool.map(self._kept.take, [part.key for part in parts])
            for part, take in zip(parts, takes, strict=True):
                part.take = take
        self.rendered = sum(not line.takes for line in self._lines)
        return [part for part in parts if part.take is None]

    def finish(self) -> None:
        """From now on the same command is a new wish."""
        self.state.unfinished = ""
        self._kept.keep_state(self.state)

    def _retake(self, lines: list[Line]) -> None:
        for line in lines:
            number = add_retake(self.state, line, self._retake_seed, self._arguments.direction)
            say(f"{line.name}: take {number}")

    async def _audition(self, client: Client) -> None:
        new = [actor for actor in self.actors.values() if not actor.key]
        if not new:
            return
        dispatcher, auditions = await self._connected(client)
        first_lines = self._screenplay.roles
        for role in (actor.role for actor in new if actor.role not in self._cast):
            say(f"note: {role.upper()} (line {first_lines[role]}) is not cast, so gets a new voice")
        with progress("casting", len(new), delay=2) as bar:

            async def hold(actor: Actor) -> None:
                await auditions.hold(actor)
                bar.update()

            await dispatcher.each(new, hold)

    async def _render(self, client: Client, parts: list[Part]) -> None:
        if not parts:
            return
        dispatcher, auditions = await self._connected(client)
        needed = [self.actors[role] for role in dict.fromkeys(part.role for part in parts)]
        clips = [actor for actor in needed if not actor.reference and not actor.error]
        await dispatcher.each(clips, auditions.encode)
        alike: dict[str, list[Part]] = {}
        for part in parts:
            alike.setdefault(part.key, []).append(part)
        sizes = {key: expected_frames(same[0].body["input"]) for key, same in alike.items()}
        # The last ones go longest first, or one long take would end on an otherwise idle card.
        order, last = list(alike), -2 * dispatcher.jobs
        order[last:] = sorted(order[last:], key=sizes.__getitem__, reverse=True)
        with progress(f"rendering {counted(self.rendered, 'line')}", sum(sizes.values())) as bar:

            async def record(key: str) -> None:
                await self._record(dispatcher, alike[key])
                bar.update(min(sizes[key], bar.total - bar.n))

            await dispatcher.each(order, record)

    async def _record(self, dispatcher: Dispatcher, alike: list[Part]) -> None:
        first = alike[0]
        actor, take = self.actors[first.role], None
        if not (error := actor.error):
            body = first.body | {"references": [actor.reference | {"speaker": 0}]}
            try:
                take, _ = await dispatcher.record(body, actor.role, self._kept.take_path(first.key))
            except TakeError as failure:
                error = str(failure)
        for part in alike:
            part.take, part.error = take, error

    async def _connected(self, client: Client) -> tuple[Dispatcher, Auditions]:
        if self._absent:
            raise self._absent
        if self._dispatcher is None:
            jobs = self._arguments.jobs
            jobs = jobs or min(JOBS_PER_WORKER * max(await client.workers(), 1), MAX_DEFAULT_JOBS)
            self._dispatcher = Dispatcher(client, self._kept, jobs, self._arguments.wait)
        fields: dict[str, Any] = {"seed": self.state.seed}
        fields |= {name: self._fields[name] for name in _AUDITION_FIELDS if name in self._fields}
        server = self.state.server
        assert server
        auditions = Auditions(self._dispatcher, self._kept, self._screenplay, server, fields)
        return self._dispatcher, auditions
