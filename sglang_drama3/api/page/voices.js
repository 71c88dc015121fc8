// The server's voices: listing, hearing and deleting them.

import { call, get } from "./api.js";
import { $, $$, confirmed, fromTemplate, reporting } from "./dom.js";
import { player } from "./player.js";
import { SPEECH, Take } from "./take.js";

export const DEFAULT_VOICE = "default";
export const VOICES = "v1/audio/voices";
const SAMPLE_LINE = "This is how I sound when I read a line.";

/** Fires "change" once `names` is fresh, and "add" with the name of a new voice. */
export const voices = Object.assign(new EventTarget(), { names: [DEFAULT_VOICE] });

const panel = $("#voices");
let sample = null; // the latest take that a voice's button played

export async function loadVoices() {
  const listed = await get(VOICES);
  const uploaded = new Map(listed.uploaded_voices.map((voice) => [voice.name, voice]));
  voices.names = listed.voices.map(({ name }) => name);
  const stored = voices.names.filter((name) => name !== DEFAULT_VOICE);
  $("ul", panel).replaceChildren(...stored.map((name) => row(name, uploaded.get(name))));
  showPlayback();
  voices.dispatchEvent(new Event("change"));
}

export function announce(news) {
  $("[role=status]", panel).textContent = news;
}

/** Only an uploaded voice has details, and can be deleted. */
function row(name, details) {
  const item = fromTemplate("#voice-template");
  item.dataset.name = $("strong", item).textContent = name;
  $(".quiet", item).textContent = details?.speaker_description ?? details?.ref_text ?? "Set up on the server";
  $(".play", item).onclick = () => reporting(panel, () => listen(name, details?.ref_text));
  const remove = $(".delete", item);
  Object.assign(remove, { hidden: !details, ariaLabel: `Delete ${name}` });
  remove.onclick = () => reporting(panel, () => deleteVoice(name));
  return item;
}

const isPlaying = (name) => sample !== null && player.take === sample && sample.request.voice === name;

/** The server gives no clip back, so the voice reads a line: in its own language, if that is known. */
async function listen(name, transcript) {
  if (isPlaying(name)) return player.stop();
  const take = new Take(SPEECH, { input: transcript || SAMPLE_LINE, voice: name });
  player.play(take);
  sample = take;
  await take.finished;
  if (take.error) throw new Error(take.error);
}

async function deleteVoice(name) {
  if (!(await confirmed(`Delete the voice “${name}”?`, "Delete"))) return;
  try {
    await call(`${VOICES}/${encodeURIComponent(name)}`, { method: "DELETE" });
    announce(`Deleted “${name}”.`);
  } finally {
    await loadVoices();
    $("#add-voice").focus();
  }
}

function showPlayback() {
  if (player.take !== sample) sample?.stop();
  for (const item of $$("li", panel)) {
    const playing = isPlaying(item.dataset.name);
    $(".play", item).ariaLabel = `${playing ? "Stop" : "Listen to"} ${item.dataset.name}`;
    $(".play", item).classList.toggle("playing", playing);
  }
}

player.addEventListener("change", showPlayback);
