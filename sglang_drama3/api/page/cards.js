// The takes, side by side, and what can be done with each.

import { showCode } from "./code.js";
import { $, element, fromTemplate, onSubmit } from "./dom.js";
import { player } from "./player.js";
import { named } from "./script.js";
import { guessSpan } from "./span.js";
import { INFILL, SPEECH, Take } from "./take.js";
import { Waveform } from "./waveform.js";

const cards = new Set();
let count = 0;

/** `names` are a script's characters. `line` is the speech request that a retake repeats. */
export function addTake(take, { origin, names, line = take.request }) {
  const card = new Card(take, ++count, origin, names, line);
  cards.add(card);
  $("#takes ul").prepend(card.root);
  card.root.scrollIntoView({ block: "nearest" });
  player.play(take);
  return card;
}

export function stopAll() {
  for (const card of cards) card.take.stop();
  player.stop();
}

player.addEventListener("change", () => cards.forEach((card) => card.showPlayback()));

class Card {
  root = fromTemplate("#take-template");
  #playing = false;
  #spanIsGuessed = true;

  constructor(take, number, origin, names, line) {
    Object.assign(this, { take, number, names, line });
    const { root } = this;
    root.ariaLabel = $("h3", root).textContent = `Take ${number}`;
    $(".origin", root).textContent = $(".origin", root).title = origin;
    $(".said", root).append(...withCuesMarked(named(take.text, names)));
    this.waveform = new Waveform($("canvas", root), take, {
      onSeek: (seconds) => player.play(take, seconds),
      onDrag: (span) => this.#setSpan(span, false),
    });
    $(".play", root).onclick = () => this.#toggle();
    $(".remove", root).onclick = () => this.#remove();
    $(".download", root).onclick = () => this.#download();
    $(".code", root).onclick = () => showCode(take);
    $("button.retake", root).onclick = () => this.#open("retake");
    $("button.infill", root).onclick = () => this.#open("infill");
    onSubmit($("form.retake", root), () => this.#retake());
    this.#startInfill();
    take.addEventListener("change", () => this.#show());
    this.#show();
  }

  showPlayback() {
    const playing = player.take === this.take;
    if (!playing && !this.#playing) return;
    this.#playing = playing;
    this.waveform.position = playing ? player.seconds : 0;
    this.waveform.draw();
    $(".play", this.root).ariaLabel = playing ? "Stop" : "Play";
    $(".play", this.root).classList.toggle("playing", playing);
  }

  #show() {
    const { take, root } = this;
    root.dataset.state = take.state;
    $(".facts", root).textContent = facts(take).join(" · ");
    if (take.state !== "streaming") {
      $(".remarks", root).textContent = remarks(take).join(" ");
      $(".error", root).textContent = take.error;
      this.infill.transcript.value = take.spoken;
    }
    $("button.retake", root).disabled = $("button.infill", root).disabled = take.state !== "done";
    $(".download", root).disabled = take.state === "streaming" || !take.seconds;
    $(".transport", root).hidden = take.state !== "streaming" && !take.seconds;
    this.waveform.draw();
  }

  #toggle() {
    if (!this.#playing) return player.play(this.take);
    this.take.stop();
    player.stop();
  }

  #remove() {
    this.take.stop();
    if (this.#playing) player.stop();
    (this.root.nextElementSibling ?? this.root.previousElementSibling ?? $("#composer textarea")).focus();
    cards.delete(this);
    this.root.remove();
  }

  #download() {
    const href = URL.createObjectURL(this.take.wav());
    element("a", { href, download: `take-${this.number}.wav` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  /** Opens one of the two forms and closes the other, or closes it if it was open. */
  #open(wanted) {
    for (const name of ["retake", "infill"]) {
      const form = $(`form.${name}`, this.root);
      form.hidden = name !== wanted || !form.hidden;
      $(`button.${name}`, this.root).ariaExpanded = String(!form.hidden);
      if (!form.hidden) form.elements[0].focus();
    }
    if (this.#spanIsGuessed && wanted === "infill") this.#guessSpan();
    this.#showSpan();
  }

  #follow(take, origin, line) {
    this.#open(null);
    addTake(take, { origin, names: this.names, line }).root.focus();
  }

  /** With a note, the model hears this take and revises it. */
  #retake() {
    const note = $("form.retake", this.root).elements.note.value.trim();
    const request = { ...this.line, seed: undefined };
    if (note) {
      request.instructions = [this.line.instructions, note].filter(Boolean).join(", ");
      request.previous_takes = [{ id: this.take.id }];
    }
    const origin = `retake of ${this.number}${note && `: ${note}`}`;
    this.#follow(new Take(SPEECH, request), origin, this.line);
  }

  #startInfill() {
    const form = $("form.infill", this.root);
    const { transcript, from, to } = (this.infill = form.elements);
    transcript.oninput = () => this.#spanIsGuessed && this.#guessSpan();
    from.oninput = to.oninput = () => {
      this.#spanIsGuessed = false;
      this.#showSpan();
    };
    $(".hear", form).onclick = () => player.play(this.take, ...this.#span);
    onSubmit(form, () => this.#replaceWords());
  }

  get #span() {
    return [Number(this.infill.from.value), Number(this.infill.to.value)];
  }

  #guessSpan() {
    const shares = guessSpan(this.take.spoken, this.infill.transcript.value);
    this.#setSpan(shares.map((share) => share * this.take.seconds), true);
  }

  #setSpan(span, isGuessed) {
    [this.infill.from.value, this.infill.to.value] = span.map((seconds) => Math.floor(100 * seconds) / 100);
    this.#spanIsGuessed = isGuessed;
    this.#showSpan();
  }

  #showSpan() {
    this.waveform.span = $("form.infill", this.root).hidden ? null : this.#span;
    this.waveform.draw();
  }

  #replaceWords() {
    const transcript = this.infill.transcript.value;
    const { speed, temperature } = this.line;
    const [from, to] = this.#span;
    const span = { prefix_seconds: from, suffix_seconds: to };
    const take = new Take(INFILL, { id: this.take.id, transcript, ...span, speed, temperature });
    this.#follow(take, `words replaced in ${this.number}`, { ...this.line, input: transcript });
  }
}

function withCuesMarked(text) {
  const parts = text.split(/(\[[^[\]]*\]|<[^<>\s]+>)/);
  return parts.map((part, index) => (index % 2 ? element("span", { className: "cue" }, part) : part));
}

function facts({ state, firstAudioMs, seconds }) {
  if (firstAudioMs === undefined) return state === "streaming" ? ["Waiting for audio…"] : [];
  return [`First audio in ${Math.round(firstAudioMs)} ms`, `${seconds.toFixed(1)} s long`];
}

function remarks({ state, outcome, ignored }) {
  const ended = outcome?.guard.some(({ action }) => action === "ended");
  return [
    state === "stopped" && "Stopped before the end.",
    outcome?.finish_reason === "length" && "Cut short: it ran too long for its text.",
    ended && outcome.finish_reason !== "length" && "The model fell silent, so words may be missing.",
    ignored && `The server ignored: ${ignored}.`,
  ].filter(Boolean);
}
