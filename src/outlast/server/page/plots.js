// The engine's state, sampled each second.

import { metrics } from "./api.js";

const SECONDS_SHOWN = 120, HEIGHT = 30; // the plot's viewBox
const TOKENS = "vllm:generation_tokens_total";
const WAITING = "vllm:num_requests_waiting", WAITING_FOR_MODEL = "outlast:requests_waiting_for_model";

const PLOTS = [
  { id: "rate", title: "Tokens/s", least: 10, read: (now, last) => (now[TOKENS] - last[TOKENS]) / (now.at - last.at) },
  { id: "queue", title: "Requests waiting", least: 5, read: (now) => now[WAITING] + (now[WAITING_FOR_MODEL] ?? 0) },
  { id: "cache", title: "KV cache in use, %", least: 1, digits: 1, read: (now) => 100 * now["vllm:kv_cache_usage_perc"] },
  { id: "restarts", title: "Restarts", least: 2, read: (now) => now["outlast:worker_restarts_total"] },
];

/** Rounds up to 1, 2 or 5 times a power of ten. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((step) => step * power >= value);
}

function addPlot({ id, title, least, digits = 0, read }) {
  const figure = document.getElementById("plot").content.firstElementChild.cloneNode(true);
  figure.id = id;
  figure.querySelector("span").textContent = title;
  document.getElementById("plots").append(figure);
  let samples = [];
  return (now, last) => {
    const value = Math.max(read(now, last), 0); // a new server's counters start again
    samples = [...samples.filter(({ at }) => at > now.at - SECONDS_SHOWN), { at: now.at, value }];
    const top = roundUp(Math.max(least, ...samples.map((sample) => sample.value)));
    const x = (sample) => SECONDS_SHOWN - (now.at - sample.at);
    const line = samples.map((sample) => `${x(sample)},${HEIGHT - 1 - ((HEIGHT - 2) * sample.value) / top}`).join(" ");
    figure.querySelector("polyline").setAttribute("points", line);
    figure.querySelector("polygon").setAttribute("points", `${x(samples[0])},${HEIGHT} ${line} ${SECONDS_SHOWN},${HEIGHT}`);
    figure.querySelector("output").textContent = value.toFixed(digits);
    figure.querySelector("small").textContent = top;
  };
}

function showHealth(text, isBad) {
  const health = document.getElementById("health");
  if (health.textContent !== text) health.textContent = text;
  health.classList.toggle("bad", isBad);
}

export async function plotForever() {
  const plots = PLOTS.map(addPlot);
  for (let last; ; await new Promise((wake) => setTimeout(wake, 1000))) {
    if (document.hidden) continue;
    try {
      const now = { ...(await metrics(AbortSignal.timeout(10_000))), at: performance.now() / 1000 };
      for (const plot of plots) plot(now, last ?? { ...now, at: now.at - 1 });
      last = now;
      showHealth("Connected", false);
    } catch {
      showHealth("The server does not answer", true);
    }
  }
}
