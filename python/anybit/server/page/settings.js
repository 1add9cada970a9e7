// The settings, which the browser keeps.
import { random } from "./chats.js";
import { $ } from "./elements.js";

const fields = $("settings").elements;
const kept = [...[...fields].filter((field) => field.name), $("key")];
const keyOf = (field) => `anybit.${field.name || field.id}`;

function keep() {
  for (const field of kept) localStorage.setItem(keyOf(field), field.value);
  document.documentElement.dataset.theme = fields.theme.value;
}

for (const field of kept) {
  field.value = localStorage.getItem(keyOf(field)) ?? "";
  field.addEventListener("input", keep);
}
keep();
$("configure").onclick = () => $("dialog").showModal();

// All that a new answer depends on, besides the conversation. A chat template may read the time.
export function newRequest(system = fields.system.value) {
  const local = new Date(Date.now() - 60000 * new Date().getTimezoneOffset());
  const request = { model: $("model").value, system, now: local.toISOString().slice(0, 19), seed: random() };
  for (const name of ["temperature", "top_p", "num_predict", "seed"]) {
    if (fields[name].value) request[name] = fields[name].valueAsNumber;
  }
  if (fields.thinking.value) request.think = fields.thinking.value === "true";
  return request;
}
