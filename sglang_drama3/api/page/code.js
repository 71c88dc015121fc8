// A take's request, as curl or Python.

import { address, hasKey, toJson } from "./api.js";
import { $, onSubmit } from "./dom.js";

const KEY_VARIABLE = "SGLANG_DRAMA3_API_KEY"; // the key itself is never written out
const dialog = $("#code-dialog");
const form = $("form", dialog);
const listing = $("pre", dialog);
const status = $("[role=status]", dialog);

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

const writers = {
  curl: (url, request) =>
    [
      `curl -sS --fail-with-body ${quoted(url)} -o take.wav`,
      ...(hasKey() ? [`-H "Authorization: Bearer $${KEY_VARIABLE}"`] : []),
      "-H 'Content-Type: application/json'",
      `-d ${quoted(toJson(request))}`,
    ].join(" \\\n  "),

  python: (url, request) =>
    [
      ...(hasKey() ? ["import os"] : []),
      "from pathlib import Path\n\nimport httpx\n\nrequest = {",
      ...Object.entries(request)
        .filter(([, value]) => value !== undefined)
        .map(([name, value]) => `    "${name}": ${value === true ? "True" : toJson(value)},`),
      "}",
      ...(hasKey() ? [`headers = {"Authorization": f"Bearer {os.environ['${KEY_VARIABLE}']}"}`] : []),
      `reply = httpx.post(${toJson(url)}, json=request, ${hasKey() ? "headers=headers, " : ""}timeout=600)`,
      'Path("take.wav").write_bytes(reply.raise_for_status().content)',
    ].join("\n"),
};

export function showCode(take) {
  const request = { ...take.request, seed: take.seed ?? take.request.seed, response_format: "wav" };
  form.onchange = () => {
    listing.textContent = writers[form.elements.language.value](address(take.path), request);
    status.textContent = "";
  };
  form.onchange();
  dialog.showModal();
}

onSubmit(form, async () => {
  try {
    await navigator.clipboard.writeText(listing.textContent);
    status.textContent = "Copied.";
  } catch {
    // Browsers offer the clipboard only on HTTPS and localhost.
    getSelection().selectAllChildren(listing);
    status.textContent = "Selected. Press Ctrl+C to copy it.";
  }
});
