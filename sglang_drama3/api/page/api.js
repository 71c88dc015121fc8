// Calls to the server, with its key, and its errors in plain words.

import { $, ask } from "./dom.js";

const KEY_ITEM = `drama3-key ${location.pathname}`;
const TAKE_FIELDS = ["id", "take_id", "previous_takes[0].id"];
const FIELD_NAMES = {
  input: "The text",
  transcript: "The text",
  instructions: "The direction",
  voice: "The voice",
  voice_description: "The description",
  name: "The name",
  audio_sample: "The clip",
  ref_text: "The clip's text",
  prefix_seconds: "The span's start",
  suffix_seconds: "The span's end",
  seed: "The seed",
  speed: "The speed",
  temperature: "The temperature",
};

let key = remembered();
let asking = null;

export const hasKey = () => key !== "";
export const address = (path) => new URL(path, document.baseURI).href;

/** JSON in which a seed, held as a BigInt, keeps all of its 64 bits. */
export function toJson(value) {
  if (typeof value === "bigint") return String(value);
  if (Array.isArray(value)) return `[${value.map(toJson).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  const entries = Object.entries(value).filter(([, item]) => item !== undefined);
  return `{${entries.map(([name, item]) => `"${name}": ${toJson(item)}`).join(", ")}}`;
}

/** Resolves to a successful response. `body` is an object or a form. */
export async function call(path, { body, method = body ? "POST" : "GET", signal } = {}) {
  const isJson = body && !(body instanceof FormData);
  for (;;) {
    const headers = isJson ? { "Content-Type": "application/json" } : {};
    // A header's characters are bytes.
    if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
    const options = { method, headers, signal, body: isJson ? toJson(body) : body };
    const response = await fetch(address(path), options).catch((error) => {
      throw signal?.aborted ? error : new Error("The server cannot be reached. Is it still running?");
    });
    if (response.ok) return response;
    if (response.status !== 401) throw new Error(await explain(response));
    if (!(await askForKey(hasKey()))) throw new Error("This server needs its API key.");
  }
}

export const get = async (path) => (await call(path)).json();

export function askForKey(refused = false) {
  const dialog = $("#key-dialog");
  const field = $("input", dialog);
  $("#change-key").hidden = false;
  $(".error", dialog).textContent = refused ? "The server did not accept that key." : "";
  asking ??= ask(dialog).then((accepted) => {
    if (accepted) remember((key = field.value.trim()));
    field.value = "";
    asking = null;
    return accepted;
  });
  return asking;
}

async function explain(response) {
  const error = (await response.json().catch(() => null))?.error;
  if (!error?.message) return `The server, or a proxy before it, answered with error ${response.status}.`;
  if (response.status === 503) return `The server cannot take this now: ${error.message}.`;
  if (response.status >= 500) return `The server failed: ${error.message}.`;
  if (TAKE_FIELDS.includes(error.param)) return "The server no longer has that take. Speak the text again.";
  const field = FIELD_NAMES[error.param];
  if (!field) return `The server refused this: ${error.message}.`;
  const cause = error.message
    .replace(`${error.param}: `, "")
    .replace(/(prefix|suffix)_seconds/g, (name) => FIELD_NAMES[name].toLowerCase());
  return `${field}${/^(and|cannot|has|holds|is|may|must|needs) /.test(cause) ? "" : ":"} ${cause}.`;
}

// A browser that blocks site data throws at any use of the storage.
function remembered() {
  try {
    return sessionStorage.getItem(KEY_ITEM) ?? "";
  } catch {
    return "";
  }
}

function remember(value) {
  try {
    sessionStorage.setItem(KEY_ITEM, value);
  } catch {
    // The key then lasts until the page is reloaded.
  }
}
