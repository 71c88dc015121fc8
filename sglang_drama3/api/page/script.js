// Turns `NAME: line` scripts into the model's speaker tags.

const MAX_SPEAKERS = 16;
// Up to three words and a direction, then a colon that is not an address's or a time's.
const TURN =
  /^\s*(\p{L}[\p{L}\p{M}\p{N}.'’_-]{0,30}(?: [\p{L}\p{M}\p{N}.'’_-]{1,30}){0,2}) ?(?:\(([^()]*)\) ?)?[:：](?!\/\/|(?<=\d.)\d)\s*/u;
const NARRATOR = "Narrator";

/** The characters' names in order of appearance, and each turn as {speaker, words}. */
export function parseScript(text) {
  const names = [];
  const speakers = new Map();
  const turns = [];
  for (const line of text.split("\n").filter((line) => line.trim())) {
    const [opening = "", name = NARRATOR, direction] = TURN.exec(line) ?? [];
    if (!opening && turns.length) {
      turns.at(-1).words += `\n${line.trim()}`;
      continue;
    }
    if (!speakers.has(name.toLowerCase())) speakers.set(name.toLowerCase(), names.push(name) - 1);
    const cue = direction ? `[${direction}] ` : "";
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
