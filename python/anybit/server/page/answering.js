// Computing an answer, for the first time or again.
import { messagesOf, withImages } from "./chats.js";
import { chunks } from "./server.js";

// Fills in `answer` by its request, as that to the last of `turns`. It ends early if `grown` is true.
export async function compute(answer, turns, { signal, grown, scored = false }) {
  const { model, system, now, think, ...options } = answer.request;
  const messages = messagesOf([...turns.slice(0, -1), { ...turns.at(-1), answer: null }], system, withImages);
  const scores = scored ? { logprobs: true, top_logprobs: 5 } : {};
  Object.assign(answer, { content: "", reasoning: "", end: "stopped" }, scored && { scores: [] });
  const body = { model, messages, think, options, ...scores, chat_template_kwargs: { now } };
  for await (const chunk of chunks(body, signal)) {
    answer.content += chunk.message.content;
    answer.reasoning += chunk.message.thinking ?? "";
    answer.scores?.push(...(chunk.logprobs ?? []));
    if (chunk.done) {
      answer.end = chunk.done_reason;
      answer.tokens = chunk.eval_count;
      answer.wait = (chunk.load_duration + chunk.prompt_eval_duration) / 1e9;
      if (chunk.eval_count > 1) answer.speed = (1e9 * chunk.eval_count) / chunk.eval_duration;
    }
    if (grown()) break;
  }
}

// Whether the last turn's answer comes out the same again. If so, it gets its tokens' scores.
export async function replay(turns, signal) {
  const { answer } = turns.at(-1);
  const again = { request: answer.request };
  const parts = ["reasoning", "content"];
  const reaches = () => parts.every((part) => again[part].startsWith(answer[part]));
  const strays = () =>
    parts.some((part) => !again[part].startsWith(answer[part]) && !answer[part].startsWith(again[part]));
  const isCut = answer.end === "stopped";
  await compute(again, turns, { signal, scored: true, grown: () => strays() || (isCut && reaches()) });
  const same = isCut ? reaches() : parts.every((part) => again[part] === answer[part]);
  if (same) answer.scores = again.scores;
  return same;
}
