// Guesses where an edit lies in a take. The model gives no times for words, so this goes by length.

const WORD = /\[[^[\]]*\]|<[^<>\s]+>|[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}]|[^\s[<\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}]+/gu;

/** The changed words' start and end, as shares of the take. With no change, its middle third. */
export function guessSpan(spoken, revised) {
  const [before, after] = [spoken, revised].map((text) => text.match(WORD) ?? []);
  const most = Math.min(before.length, after.length);
  let head = 0;
  let tail = 0;
  while (head < most && before[head] === after[head]) head++;
  while (head + tail < most && before.at(-1 - tail) === after.at(-1 - tail)) tail++;
  const total = length(before);
  if (!total || (head === before.length && head === after.length)) return [1 / 3, 2 / 3];
  return [head, before.length - tail].map((count) => length(before.slice(0, count)) / total);
}

/** Cues and tags are not spoken. */
function length(words) {
  return words.reduce((sum, word) => sum + (/^[[<]/.test(word) ? 0 : word.length + 1), 0);
}
