// The dialog that adds a voice from a file, the microphone or a description.

import { call } from "./api.js";
import { $, $$, confirmed, onSubmit, reporting } from "./dom.js";
import { player } from "./player.js";
import { SPEECH, Take } from "./take.js";
import { VOICES, announce, loadVoices, voices } from "./voices.js";

const MAX_RECORDING_S = 55; // the server takes 60
const PASSAGE =
  "The morning train was late again, so I walked along the river. Have you ever noticed how quiet a city is before eight?";
const HINTS = {
  upload: "Ten to twenty seconds of clear speech are enough. Type exactly what is said.",
  record: "Read the words above aloud, or write your own.",
  describe: "Each try is another voice. Save keeps the one that you heard last.",
};

const dialog = $("#voice-dialog");
const form = $("form", dialog);
const fields = form.elements;
const status = $("[role=status]", form);
const playback = $("audio", form);
let recorder = null;
let recording = null; // a promise of its Blob
let tried = null; // the take of the latest description

function showSource() {
  const source = fields.source.value;
  hush();
  for (const set of $$("fieldset", form)) set.hidden = set.disabled = !set.dataset.for.includes(source);
  if (["", PASSAGE].includes(fields.words.value)) fields.words.value = source === "upload" ? "" : PASSAGE;
  status.textContent = HINTS[source];
  $(".error", form).textContent = "";
}

function hush() {
  recorder?.stop();
  playback.pause();
  tried?.stop();
  if (player.take === tried) player.stop();
}

async function toggleRecording() {
  if (recorder) return recorder.stop();
  if (!navigator.mediaDevices) {
    throw new Error("Browsers offer the microphone only on HTTPS or localhost. Upload a clip instead.");
  }
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch(({ name }) => {
    throw new Error(name === "NotAllowedError" ? "The browser denied the microphone." : "No microphone could be opened.");
  });
  const release = () => stream.getTracks().forEach((track) => track.stop());
  if (recorder || !dialog.open || fields.source.value !== "record") return release();
  recorder = new MediaRecorder(stream);
  const timer = setTimeout(() => recorder.stop(), 1000 * MAX_RECORDING_S);
  recording = new Promise((resolve) => (recorder.ondataavailable = ({ data }) => resolve(data)));
  recorder.start();
  showRecording(null);
  const clip = await recording;
  clearTimeout(timer);
  release();
  recorder = null;
  showRecording(clip);
}

function showRecording(clip) {
  const button = $(".record", form);
  button.textContent = recorder ? "Stop recording" : clip ? "Record again" : "Start recording";
  button.classList.toggle("live", recorder !== null);
  playback.pause();
  playback.hidden = !clip;
  URL.revokeObjectURL(playback.src);
  if (clip) playback.src = URL.createObjectURL(clip);
}

const described = () => ({ input: fields.words.value, voice_description: fields.description.value });

async function tryVoice({ again }) {
  const request = described();
  if (!request.voice_description.trim()) throw new Error("Describe the voice first.");
  const usable = tried && ["streaming", "done"].includes(tried.state);
  if (again || !usable || JSON.stringify(tried.request) !== JSON.stringify(request)) {
    tried?.stop();
    player.play((tried = new Take(SPEECH, request)));
  }
  const take = tried;
  await take.finished;
  if (take.state === "stopped") throw new DOMException("stopped", "AbortError");
  if (take.error) throw new Error(take.error);
  return take;
}

async function voiceBody(name) {
  const source = fields.source.value;
  if (source === "describe") {
    const take = await tryVoice({ again: false });
    const consent = "made from a description";
    return { name, consent, take_id: take.id, speaker_description: take.request.voice_description };
  }
  recorder?.stop();
  const clip = source === "upload" ? fields.file.files[0] : await recording;
  if (!clip) throw new Error("Record the voice first.");
  const body = new FormData();
  body.set("name", name);
  body.set("consent", "confirmed on the server's page");
  body.set("ref_text", fields.words.value);
  body.set("audio_sample", clip);
  return body;
}

async function save() {
  const name = fields.voice.value.trim();
  const taken = voices.names.some((other) => other.toLowerCase() === name.toLowerCase());
  if (taken && !(await confirmed(`Replace the voice “${name}”?`, "Replace"))) return;
  const button = $(".primary", form);
  button.disabled = true;
  status.textContent = "Saving…";
  try {
    const voice = await (await call(VOICES, { body: await voiceBody(name) })).json();
    await loadVoices();
    voices.dispatchEvent(new CustomEvent("add", { detail: voice.name }));
    announce(`Added “${voice.name}”.`);
    dialog.close();
  } finally {
    button.disabled = false;
    status.textContent = HINTS[fields.source.value];
  }
}

export function startNewVoice() {
  $("#add-voice").onclick = () => {
    form.reset();
    recording = tried = null;
    showRecording(null);
    showSource();
    dialog.showModal();
  };
  for (const radio of fields.source) radio.onchange = showSource;
  fields.file.onchange = () => {
    fields.voice.value ||= fields.file.files[0]?.name.replace(/\.[^.]*$/, "") ?? "";
  };
  $(".record", form).onclick = () => reporting(form, toggleRecording);
  $(".try", form).onclick = () => reporting(form, () => tryVoice({ again: true }));
  onSubmit(form, () => reporting(form, save));
  dialog.onclose = hush;
}
