// Turns `NAME: line` scripts into the model's speaker tags.

const MAX_SPEAKERS = 16;
// Up to three words and a direction, then a colon that is not an address's or a time's.
const TURN =
  /^\s*(\p{L}[\p{L}\p{M}\p{N}.'’_-]{0,30}(?: [\p{L}\p{M}\p{N}.'’_-]{1,30}){0,2}) ?(?:\(([^()]*)\) ?)?[:：](?!\/\/|(?<=\d.)\d)\s*/u;
const NARRATOR = "Narrator";
const PRODUCTION_CUE = /^(?:s?fx|sound(?: effects?)?|music)$/i;
const CAMERA_MARK = /^(?:cont['’]?d|v\.?o|o\.?[sc])\.?$/i;
const PROSE = / \p{Ll}\S*$/u; // as in "He said: go."

/** The characters' names in order of appearance, and each turn as {speaker, words}. */
export function parseScript(text) {
  const names = [];
  const speakers = new Map();
  const turns = [];
  const lines = text.split("\n").filter((line) => line.trim());
  const labels = lines.map((line) => TURN.exec(line));
  const uses = new Map();
  for (const key of labels.map((label) => label?.[1].toLowerCase())) uses.set(key, (uses.get(key) ?? 0) + 1);
  for (const [at, line] of lines.entries()) {
    const label = labels[at];
    const isName = label && !(PROSE.test(label[1]) && uses.get(label[1].toLowerCase()) === 1);
    const [opening = "", name = NARRATOR, direction] = isName ? label : [];
    if (PRODUCTION_CUE.test(name)) continue;
    if (!opening && turns.length) {
      turns.at(-1).words += `\n${line.trim()}`;
      continue;
    }
    if (!speakers.has(name.toLowerCase())) speakers.set(name.toLowerCase(), names.push(name) - 1);
    const cue = direction && !CAMERA_MARK.test(direction) ? `[${direction}] ` : "";
    turns.push({ speaker: speakers.get(name.toLowerCase()), words: cue + line.slice(opening.length) });
  }
  return { names, turns };
}

export function tagged({ names, turns }) {
  if (names.length > MAX_SPEAKERS) {
    throw new Error(
      `This script has ${names.length} characters, and a request holds ${MAX_SPEAKERS}. ` +
        "The command sglang-drama3 speak takes any number.",
    );
  }
  return turns.map(({ speaker, words }) => `<|speaker:${speaker}|> ${words.trim()}`).join("\n");
}

/** The reverse, for showing a take's text. */
export function named(text, names) {
  return text.replace(/<\|speaker:(\d+)\|> ?/g, (tag, n) => (names[n] ? `${names[n]}: ` : tag));
}
