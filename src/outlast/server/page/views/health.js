// Asks the server for its metrics each second, says when it is away, and catches up when it has changed.

import { metrics } from "../client/api.js";
import { discardLeftovers } from "../client/leftovers.js";
import { models, refreshModels } from "../client/models.js";
import { byId } from "../dom.js";
import { notify } from "./notices.js";
import { plot } from "./plots.js";

const PERIOD_MS = 1000;
const TIMEOUT_MS = 5000;
const PAUSE_MS = 3 * PERIOD_MS; // between two samples, after which the tab must have been hidden or asleep
const OF_MODELS = ["outlast:model_loaded", "outlast:model_loads_total", "outlast:requests_waiting_for_model"];

let awaySince = null;
let known = null; // what the metrics said of the models when those were last listed

function showAway(isAway) {
  awaySince = isAway ? (awaySince ?? new Date()) : null;
  byId("health").classList.toggle("bad", isAway);
  byId("health").firstElementChild.textContent = isAway ? "No connection" : "Connected";
  const since = awaySince?.toLocaleTimeString();
  notify("server", isAway && `The server has not answered since ${since}. The page reconnects when it is back.`);
}

async function catchUp({ sums, modelNames }) {
  const said = JSON.stringify([modelNames, OF_MODELS.map((name) => sums[name])]);
  if (said === known && !models.some(({ status }) => status?.endsWith("loading"))) return;
  known = said;
  try {
    await refreshModels();
    await discardLeftovers();
  } catch (error) {
    if (error.status !== 401) known = null; // to try again
  }
}

export async function watchServer() {
  for (let endedAt = 0; ; await new Promise((wake) => setTimeout(wake, PERIOD_MS))) {
    if (document.hidden) continue;
    const isAfterPause = Date.now() > endedAt + PAUSE_MS;
    const sample = await metrics(AbortSignal.timeout(TIMEOUT_MS)).catch(() => null);
    endedAt = Date.now();
    plot(sample?.sums, isAfterPause);
    showAway(!sample);
    if (sample) catchUp(sample);
    else known = null;
  }
}
