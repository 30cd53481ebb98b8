// Plots of the engine's metrics. Where there are no samples the line has a gap, which is shaded if the server was away.

import { byId } from "../dom.js";

const SECONDS_SHOWN = 120; // the width of a plot's viewBox
const HEIGHT = 30;
const TOKENS = "vllm:generation_tokens_total";
const WAITING = "vllm:num_requests_waiting";
const WAITING_FOR_MODEL = "outlast:requests_waiting_for_model";

const PLOTS = [
  { id: "rate", title: "Tokens/s", least: 10, read: (now, last) => (now[TOKENS] - last[TOKENS]) / (now.at - last.at) },
  { id: "queue", title: "Requests waiting", least: 5, read: (now) => now[WAITING] + (now[WAITING_FOR_MODEL] ?? 0) },
  {
    id: "cache",
    title: "KV cache in use, %",
    least: 1,
    digits: 1,
    read: (now) => 100 * now["vllm:kv_cache_usage_perc"],
  },
  { id: "restarts", title: "Worker restarts", least: 2, read: (now) => now["outlast:worker_restarts_total"] },
];

let stretches = []; // of samples without a gap: {isOutage, samples: [{at, values}]}
let last = null;

/** Rounds up to 1, 2 or 5 times a power of ten. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((step) => step * power >= value);
}

function draw({ id, least, digits = 0 }, now) {
  const figure = byId(id);
  const measured = stretches.filter(({ isOutage }) => !isOutage).map(({ samples }) => samples);
  const outages = stretches.filter(({ isOutage }) => isOutage).map(({ samples }) => samples);
  const top = roundUp(Math.max(least, ...measured.flat().map(({ values }) => values[id])));
  const x = ({ at }) => (SECONDS_SHOWN - (now - at)).toFixed(1);
  const y = ({ values }) => (HEIGHT - 1 - ((HEIGHT - 2) * values[id]) / top).toFixed(1);
  const line = (samples) => samples.map((sample) => `${x(sample)},${y(sample)}`).join(" ");
  const paths = {
    line: measured.map((samples) => `M${line(samples)}`),
    area: measured.map((samples) => `M${x(samples[0])},${HEIGHT} ${line(samples)} V${HEIGHT}Z`),
    outage: outages.map((samples) => `M${x(samples[0]) - 1},0 H${x(samples.at(-1))} V${HEIGHT} H${x(samples[0]) - 1}Z`),
  };
  for (const [name, parts] of Object.entries(paths)) figure.querySelector(`.${name}`).setAttribute("d", parts.join(""));
  figure.querySelector("output").textContent = stretches.at(-1).samples.at(-1).values?.[id].toFixed(digits) ?? "–";
  figure.querySelector("small").textContent = top;
}

/** Adds a sample, or with null a moment at which the server did not answer. `isAfterPause` leaves a gap before it. */
export function plot(sums, isAfterPause) {
  const at = Date.now() / 1000;
  const now = sums && { ...sums, at };
  const isOutage = !sums;
  if (isAfterPause || stretches.at(-1)?.isOutage !== isOutage) {
    stretches.push({ isOutage, samples: [] });
    last = now;
  }
  // A new server's counters start again, and a stretch's first sample has no rate.
  const values = now && Object.fromEntries(PLOTS.map(({ id, read }) => [id, Math.max(read(now, last) || 0, 0)]));
  stretches.at(-1).samples.push({ at, values });
  for (const stretch of stretches) stretch.samples = stretch.samples.filter((each) => each.at > at - SECONDS_SHOWN);
  stretches = stretches.filter(({ samples }) => samples.length);
  last = now;
  for (const each of PLOTS) draw(each, at);
  byId("outage").hidden = !stretches.some((stretch) => stretch.isOutage);
}

for (const { id, title } of PLOTS) {
  const figure = Object.assign(byId("plot").content.firstElementChild.cloneNode(true), { id });
  figure.querySelector("span").textContent = title;
  byId("outage").before(figure);
}
