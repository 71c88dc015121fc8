// The form that turns text, a cast and settings into a request.

import { addTake } from "./cards.js";
import { $, $$, element, onSubmit, reporting } from "./dom.js";
import { parseScript, tagged } from "./script.js";
import { SPEECH, Take } from "./take.js";
import { DEFAULT_VOICE, voices } from "./voices.js";

const form = $("#composer");
const fields = form.elements;
const examples = {
  line: "[warmly] Welcome aboard. [whispers] The best seats are at the back.",
  script: "ANNA: [sighs] We missed the last train.\nBEN (cheerfully): Then we walk.",
};
const chosen = new Map(); // a role's name in lower case, and the voice picked for it
const ONE_VOICE = "Voice";

const isScript = () => fields.mode.value === "script";
const roles = () => (isScript() ? parseScript(fields.text.value).names : [ONE_VOICE]);

/** What was picked, or else the stored voice of the role's own name. */
function voiceOf(role) {
  const wanted = (chosen.get(role.toLowerCase()) ?? role).toLowerCase();
  return voices.names.find((name) => name.toLowerCase() === wanted) ?? DEFAULT_VOICE;
}

function showCast() {
  const pickers = roles().map((role) => {
    const options = voices.names.map((name) => new Option(name, name));
    const select = element("select", { ariaLabel: role }, ...options);
    select.value = voiceOf(role);
    select.onchange = () => chosen.set(role.toLowerCase(), select.value);
    return element("label", {}, element("bdi", {}, role), select);
  });
  $("#cast").replaceChildren(...pickers);
}

function settings() {
  const read = (name, convert) => (fields[name].value.trim() ? convert(fields[name].value.trim()) : undefined);
  return {
    instructions: read("instructions", String),
    language: read("language", String),
    speed: read("speed", Number),
    temperature: read("temperature", Number),
    seed: read("seed", BigInt),
    text_format: fields.markdown.checked ? "markdown" : undefined,
    split_turns: fields.split_turns.checked || undefined,
  };
}

function speak() {
  const cast = roles().map((role, speaker) => ({ voice: voiceOf(role), speaker }));
  const references = cast.filter(({ voice }) => voice !== DEFAULT_VOICE);
  const request = isScript()
    ? { input: tagged(parseScript(fields.text.value)), references: references[0] && references }
    : { input: fields.text.value, voice: references[0]?.voice };
  addTake(new Take(SPEECH, { ...request, ...settings() }), {
    origin: cast.map(({ voice }) => voice).join(", "),
    names: isScript() ? roles() : [],
  });
}

function insertCue({ before, after = "" }) {
  const { text } = fields;
  const { selectionStart: start, selectionEnd: end } = text;
  text.focus();
  text.setRangeText(before + text.value.slice(start, end) + after);
  text.setSelectionRange(start + before.length, end + before.length);
}

/** An example gives way to the other mode's. What the user wrote stays. */
function showMode() {
  if (["", ...Object.values(examples)].includes(fields.text.value)) {
    fields.text.value = examples[fields.mode.value];
  }
  showCast();
}

export function startComposer() {
  onSubmit(form, () => reporting(form, speak));
  fields.text.oninput = showCast;
  form.onkeydown = (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    form.requestSubmit();
  };
  // The browser cannot point at a wrong value that is folded away.
  form.addEventListener("invalid", (event) => event.target.closest("details")?.setAttribute("open", ""), true);
  for (const radio of fields.mode) radio.onchange = showMode;
  for (const chip of $$("#cues button")) chip.onclick = () => insertCue(chip.dataset);
  voices.addEventListener("change", showCast);
  voices.addEventListener("add", ({ detail: name }) => {
    chosen.set(ONE_VOICE.toLowerCase(), name);
    showCast();
  });
  showMode();
}
