// Runs answers. Each is a background response, which any tab can follow from the last event that it has stored.
//
// An answer's status is `running`, and then one of:
//   done, stopped  by the model, or by the user
//   cut            at the limit on tokens
//   full           the conversation does not fit the context, or another limit on a request's size
//   refused        the server would not take the request
//   lost           the server no longer has it
//   failed         for any other cause

import * as chats from "../state/chats.js";
import { emit, on } from "../state/events.js";
import { CAUGHT_UP, followResponse, startResponse, streamResponse, Unreachable } from "./api.js";
import { discard } from "./leftovers.js";
import { chosenModel, models, refreshModels } from "./models.js";
import { leavingOutMore, requestFor } from "./prompt.js";

const SAVE_MS = 1000;
const RETRY_MS = 1000;
const FEW_ANSWERS = 2;
const PASSING = [401, 503, 507]; // statuses after which a response may still go on
const TOO_LARGE = /maximum context length|larger than the limit|limit_mm_per_prompt/;
const GROWING = { "response.output_text.delta": "text", "response.reasoning_text.delta": "reasoning" };
const ENDINGS = ["response.completed", "response.incomplete", "response.failed"];

const runs = new Map(); // by the answer's id

/** This tab's work on one answer. */
class Run {
  connection = new AbortController();
  trouble = null; // why no events arrive just now
  startedAt = null; // null if the answer was not watched throughout, so that its speed is unknown
  firstAt = null;
  savedAt = 0;

  constructor(answer) {
    this.answer = answer;
    runs.set(answer.id, this);
  }

  get isRunning() {
    return this.answer.status === "running";
  }

  /** A browser has six connections to a server, for all its tabs. So answers out of view are polled, unless few run. */
  get keepsConnection() {
    if (!document.hidden && location.hash === `#${this.answer.conversation}`) return true;
    return this.startedAt !== null && chats.runningAnswers().length <= FEW_ANSWERS;
  }

  async perform(work) {
    try {
      await work();
    } catch (error) {
      await end(this.answer, { status: this.statusAfter(error), error: error.message });
    }
    runs.delete(this.answer.id);
  }

  statusAfter({ status, message }) {
    if (this.answer.response) return status === 404 ? "lost" : "failed";
    return TOO_LARGE.test(message) ? "full" : status === 400 ? "refused" : "failed";
  }

  /** Stop does not abort the first request: only its reply names the response, which must then be deleted. */
  async start(makesRoom) {
    const { answer } = this;
    await refreshModels();
    const model = chosenModel();
    if (!model) throw new Error("This server has no model that can chat.");
    answer.model = model.id;
    while (this.isRunning && !answer.response) {
      const request = requestFor(answer, model);
      this.startedAt = performance.now();
      try {
        answer.response = await startResponse(request);
      } catch (error) {
        // A server whose storage is full can still answer.
        if (error.status === 507) return this.read(await streamResponse(request, this.connection.signal));
        if (!makesRoom || !TOO_LARGE.test(error.message) || leavingOutMore(answer) === answer.leftOut) throw error;
        answer.leftOut = leavingOutMore(answer);
      }
    }
    if (this.isRunning) await this.follow();
    else if (answer.response) await discard(answer.response);
  }

  async follow() {
    const { answer } = this;
    while (this.isRunning) {
      chats.save(answer);
      try {
        await this.read(await followResponse(answer.response, answer.sequence, this.connection.signal));
      } catch (error) {
        if (!(error instanceof Unreachable || PASSING.includes(error.status))) throw error;
        this.trouble = error.status === 503 ? new Unreachable().message : error.message;
        emit("chats");
      }
      this.startedAt = null;
      if (this.isRunning) await new Promise((wake) => setTimeout(wake, RETRY_MS));
    }
  }

  async read(events) {
    this.trouble = null;
    emit("chats");
    for await (const event of events) {
      if (!this.isRunning) return;
      if (ENDINGS.includes(event.type)) return end(this.answer, this.endingOf(event.response));
      if (event !== CAUGHT_UP) this.take(event);
      else if (this.answer.response && !this.keepsConnection) return;
    }
    throw new Unreachable();
  }

  take({ type, delta, sequence_number }) {
    const { answer } = this;
    const now = performance.now();
    answer.sequence = sequence_number;
    if (type in GROWING) {
      answer[GROWING[type]] += delta;
      this.firstAt ??= now;
    }
    if (answer.response && now > this.savedAt + SAVE_MS) {
      this.savedAt = now;
      chats.save(answer);
    }
    emit("chats");
  }

  endingOf({ status, error, usage }) {
    if (status === "failed") return { status, error: error.message };
    if (status === "cancelled") return { status: "stopped" };
    const context = models.find(({ id }) => id === this.answer.model)?.max_model_len;
    const stats = { tokens: usage.output_tokens, contextUsed: usage.total_tokens, context };
    if (this.startedAt && this.firstAt) {
      stats.firstTokenS = (this.firstAt - this.startedAt) / 1000;
      stats.tokensPerS = (1000 * (stats.tokens - 1)) / Math.max(performance.now() - this.firstAt, 1);
    }
    return { status: status === "completed" ? "done" : stats.contextUsed >= context ? "full" : "cut", stats };
  }
}

/** The ending is stored first, so that another tab finds it once the response is gone. */
async function end(answer, ending) {
  if (answer.status !== "running") return;
  const { response } = Object.assign(answer, ending);
  await chats.save(answer);
  if (response) await discard(response);
}

/** Adds a question, and answers it. */
export function ask(conversation, parent, text, attachments) {
  const question = chats.add(conversation, parent, { role: "user", text, attachments });
  chats.save(question);
  answer(question);
}

/**
 * Adds an answer to a question. It takes the place of the answer `after`, and with `continues` goes on from its text.
 * With `makesRoom` it leaves out as many earlier messages as it must. Later answers leave those out too.
 */
export function answer(question, { after, continues = false, makesRoom = false } = {}) {
  const { text, reasoning } = continues && after.text ? after : { text: "", reasoning: "" };
  const leftOut = makesRoom ? leavingOutMore(after) : ((after ?? chats.pathTo(question).at(-2))?.leftOut ?? 0);
  const fields = { role: "assistant", text, reasoning, status: "running", leftOut, sequence: -1 };
  const run = new Run(chats.add(question.conversation, question.id, fields));
  run.perform(() => run.start(makesRoom));
}

export function stop(conversation) {
  for (const each of chats.runningAnswers(conversation)) end(each, { status: "stopped" });
}

export function troubleOf(answer) {
  return runs.get(answer.id)?.trouble;
}

/** Ends the runs that are over, and takes up stored answers. Hidden tabs leave those to the tab in view. */
function keepUp() {
  for (const run of runs.values()) {
    if (!chats.conversations.has(run.answer.conversation)) end(run.answer, { status: "stopped" });
    if (!run.isRunning) run.connection.abort();
  }
  for (const each of document.hidden ? [] : chats.runningAnswers()) {
    if (!each.response || runs.has(each.id)) continue;
    const run = new Run(each);
    run.perform(() => run.follow());
  }
}

on("chats", keepUp);
document.addEventListener("visibilitychange", () => {
  for (const run of runs.values()) if (run.isRunning && run.answer.response) chats.save(run.answer); // before a reload
  keepUp();
});
