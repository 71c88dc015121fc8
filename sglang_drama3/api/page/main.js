import { askForKey, get, hasKey } from "./api.js";
import { stopAll } from "./cards.js";
import { startComposer } from "./composer.js";
import { $, $$, reporting } from "./dom.js";
import { startNewVoice } from "./new-voice.js";
import { loadVoices } from "./voices.js";

const DEMO_MODEL = "demo-noise";

function connect() {
  return reporting($("#page-error"), async () => {
    const [{ id }] = (await get("v1/models")).data;
    $("#model").textContent = id;
    $("#demo").hidden = id !== DEMO_MODEL;
    await loadVoices();
  });
}

for (const button of $$("dialog .close")) button.onclick = () => button.closest("dialog").close();
$("#stop").onclick = stopAll;
document.onkeydown = ({ key }) => {
  if (key === "Escape" && !$("dialog[open]")) stopAll();
};
$("#change-key").hidden = !hasKey();
$("#change-key").onclick = () => askForKey();
// A key may also be given later, when a request is refused.
$("#key-dialog").addEventListener("close", ({ target }) => {
  if (target.returnValue === "yes" && $("#page-error").textContent) setTimeout(connect);
});

startComposer();
startNewVoice();
connect();
