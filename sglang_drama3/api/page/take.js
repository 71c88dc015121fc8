// One request, and its audio as it arrives.

import { call, get } from "./api.js";

export const SPEECH = "v1/audio/speech";
export const INFILL = "v1/audio/infill";
export const PEAK_SAMPLES = 256;

/** Fires "change" with each packet, and at the end. */
export class Take extends EventTarget {
  state = "streaming"; // then done, stopped or failed
  error = "";
  rate = 44100;
  peaks = []; // of each PEAK_SAMPLES samples, from 0 to 1
  #bytes = new Uint8Array(1 << 18);
  #size = 0;
  #abort = new AbortController();

  constructor(path, request) {
    super();
    Object.assign(this, { path, request });
    this.finished = this.#run();
  }

  get samples() {
    return new Int16Array(this.#bytes.buffer, 0, this.#size >> 1);
  }

  get seconds() {
    return (this.#size >> 1) / this.rate;
  }

  get text() {
    return this.request.input ?? this.request.transcript;
  }

  /** The text without Markdown's marks. */
  get spoken() {
    const chunks = this.request.text_format && this.outcome?.chunks;
    return chunks ? chunks.map(({ text }) => text).join("\n") : this.text;
  }

  stop() {
    this.#abort.abort();
  }

  wav() {
    const { samples } = this;
    const header = new DataView(new ArrayBuffer(44));
    const name = (at, text) => [...text].forEach((c, i) => header.setUint8(at + i, c.charCodeAt(0)));
    name(0, "RIFF");
    header.setUint32(4, 36 + samples.byteLength, true);
    name(8, "WAVEfmt ");
    header.setUint32(16, 16, true);
    header.setUint16(20, 1, true); // PCM
    header.setUint16(22, 1, true); // channels
    header.setUint32(24, this.rate, true);
    header.setUint32(28, 2 * this.rate, true);
    header.setUint16(32, 2, true); // bytes a sample
    header.setUint16(34, 16, true);
    name(36, "data");
    header.setUint32(40, samples.byteLength, true);
    return new Blob([header, samples], { type: "audio/wav" });
  }

  async #run() {
    const { signal } = this.#abort;
    try {
      const body = { ...this.request, response_format: "pcm", stream: true };
      const since = performance.now();
      const response = await call(this.path, { body, signal });
      this.#readHeaders(response.headers);
      const reader = response.body.getReader();
      for (let packet; (packet = (await reader.read()).value); ) {
        this.firstAudioMs ??= performance.now() - since;
        this.#append(packet);
        this.dispatchEvent(new Event("change"));
      }
      this.outcome = await this.#readOutcome();
      this.state = "done";
    } catch (error) {
      if (!signal.aborted) this.error = this.id ? await this.#whyBroken() : error.message;
      this.state = signal.aborted ? "stopped" : "failed";
    }
    this.dispatchEvent(new Event("change"));
  }

  #readHeaders(headers) {
    this.id = headers.get("X-SGLang-Omni-Speech-Id");
    this.rate = Number(headers.get("X-Sample-Rate"));
    this.seed = BigInt(headers.get("X-Seed"));
    this.ignored = headers.get("X-Ignored-Fields");
  }

  /** The audio is whole without it. */
  #readOutcome() {
    return get(`${SPEECH}/${this.id}`).catch(() => null);
  }

  async #whyBroken() {
    const cause = (await this.#readOutcome())?.error ?? "the connection was lost";
    return `The audio broke off: ${cause}.`;
  }

  #append(packet) {
    if (this.#size + packet.length > this.#bytes.length) {
      const larger = new Uint8Array(2 * (this.#size + packet.length));
      larger.set(this.#bytes);
      this.#bytes = larger;
    }
    this.#bytes.set(packet, this.#size);
    this.#size += packet.length;
    const { samples, peaks } = this;
    for (let at = peaks.length * PEAK_SAMPLES; at + PEAK_SAMPLES <= samples.length; at += PEAK_SAMPLES) {
      let peak = 0;
      for (let i = at; i < at + PEAK_SAMPLES; i++) peak = Math.max(peak, Math.abs(samples[i]));
      peaks.push(peak / 32768);
    }
  }
}
