// Plays one take at a time, whether it is whole or still arriving.

const AHEAD_S = 2; // a hidden tab's timers may fire only once a second
const START_DELAY_S = 0.05;

/** Fires "change" as the position moves, and when it starts or stops. */
class Player extends EventTarget {
  take = null;
  #context = null;
  #queued = []; // {source, at: the context's time, from and to: samples of the take}
  #next = 0;
  #end = Infinity;
  #timer = 0;

  /** A browser allows the first call only from a click or a key. */
  play(take, fromSeconds = 0, toSeconds = Infinity) {
    this.stop();
    // At the model's rate, or each packet would be resampled alone and click at its edges.
    this.#context ??= new AudioContext({ sampleRate: take.rate });
    this.#context.resume();
    this.take = take;
    this.#next = Math.round(fromSeconds * take.rate);
    this.#end = Math.round(toSeconds * take.rate);
    take.addEventListener("change", this.#pump);
    this.#timer = setInterval(this.#pump, 40);
    this.#pump();
  }

  stop() {
    if (!this.take) return;
    clearInterval(this.#timer);
    this.take.removeEventListener("change", this.#pump);
    for (const { source } of this.#queued.splice(0)) source.stop();
    this.take = null;
    this.dispatchEvent(new Event("change"));
  }

  get seconds() {
    const [playing] = this.#queued;
    if (!playing) return this.#next / this.take.rate;
    return playing.from / this.take.rate + Math.max(0, this.#context.currentTime - playing.at);
  }

  #pump = () => {
    const { take } = this;
    const now = this.#context.currentTime;
    const endOf = ({ at, from, to }) => at + (to - from) / take.rate;
    this.#queued = this.#queued.filter((part) => endOf(part) > now);
    const at = this.#queued.length ? endOf(this.#queued.at(-1)) : now + START_DELAY_S;
    const available = Math.min(take.samples.length, this.#end);
    if (this.#next < available && at < now + AHEAD_S) {
      this.#queue(at, Math.min(available, this.#next + AHEAD_S * take.rate));
    }
    const more = take.state === "streaming" && this.#next < this.#end;
    if (this.#queued.length || more) this.dispatchEvent(new Event("change"));
    else this.stop();
  };

  #queue(at, to) {
    const { rate, samples } = this.take;
    const from = this.#next;
    const buffer = new AudioBuffer({ length: to - from, sampleRate: rate });
    buffer.copyToChannel(Float32Array.from(samples.subarray(from, to), (value) => value / 32768), 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    at = Math.round(at * rate) / rate; // on a sample, so that packets join exactly
    source.start(at);
    this.#queued.push({ source, at, from, to });
    this.#next = to;
  }
}

export const player = new Player();
