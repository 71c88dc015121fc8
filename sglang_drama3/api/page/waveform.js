// A take's waveform, with the playhead and a span that can be dragged out.

import { PEAK_SAMPLES } from "./take.js";

const BAR_PX = 3;
const DRAG_PX = 4;
const STEP_S = 1;

export class Waveform {
  position = 0;
  span = null; // [from, to] in seconds

  constructor(canvas, take, { onSeek, onDrag }) {
    Object.assign(this, { canvas, take });
    let start = null;
    let dragged = false;
    canvas.onpointerdown = (event) => {
      [start, dragged] = [event, false];
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      if (!start || !this.span) return;
      dragged ||= Math.abs(event.clientX - start.clientX) > DRAG_PX;
      if (dragged) onDrag([start, event].map((at) => this.#secondsAt(at)).sort((a, b) => a - b));
    };
    canvas.onpointerup = (event) => {
      if (start && !dragged) onSeek(this.#secondsAt(event));
      start = null;
    };
    canvas.onpointercancel = () => (start = null);
    canvas.onkeydown = (event) => {
      const steps = { ArrowLeft: -STEP_S, ArrowRight: STEP_S, Home: -Infinity, End: Infinity };
      if (!(event.key in steps)) return;
      event.preventDefault();
      onSeek(this.#clamp(this.position + steps[event.key]));
    };
    new ResizeObserver(() => this.draw()).observe(canvas);
  }

  draw() {
    const { canvas, take } = this;
    const { clientWidth: width, clientHeight: height } = canvas;
    canvas.ariaValueMax = take.seconds.toFixed(1);
    canvas.ariaValueNow = this.position.toFixed(1);
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const pen = canvas.getContext("2d");
    const style = getComputedStyle(canvas);
    const perSecond = width / this.#shownSeconds;
    pen.scale(devicePixelRatio, devicePixelRatio);
    if (this.span) {
      const [from, to] = this.span.map((seconds) => seconds * perSecond);
      pen.fillStyle = style.getPropertyValue("--span");
      pen.fillRect(from, 0, Math.max(2, to - from), height);
    }
    const colours = ["--wave", "--accent"].map((name) => style.getPropertyValue(name));
    const peakAt = (x) => Math.floor((x / perSecond) * (take.rate / PEAK_SAMPLES));
    for (let x = 0; x < width; x += BAR_PX) {
      const last = Math.min(take.peaks.length - 1, peakAt(x + BAR_PX));
      let peak = 0;
      for (let at = peakAt(x); at <= last; at++) peak = Math.max(peak, take.peaks[at]);
      const bar = Math.max(1, Math.sqrt(peak) * height); // the root lets quiet speech show
      pen.fillStyle = colours[Number(x < this.position * perSecond)];
      pen.fillRect(x, (height - bar) / 2, BAR_PX - 1, bar);
    }
  }

  /** A stream's scale doubles when it is full, rather than moving with every packet. */
  get #shownSeconds() {
    const { state, seconds } = this.take;
    return state === "streaming" ? 2 ** Math.ceil(Math.log2(Math.max(4, seconds))) : seconds || 1;
  }

  #secondsAt({ clientX }) {
    const { left, width } = this.canvas.getBoundingClientRect();
    return this.#clamp(((clientX - left) / width) * this.#shownSeconds);
  }

  #clamp(seconds) {
    return Math.min(Math.max(seconds, 0), this.take.seconds);
  }
}
