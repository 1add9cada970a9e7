// The chat that is shown, and what the controls do with it.
import { compute, replay } from "./answering.js";
import { exported, imported, newChat, remove, save, savedChats } from "./chats.js";
import { $, button, element } from "./elements.js";
import { ask } from "./server.js";
import { newRequest } from "./settings.js";
import { record, wordsOf } from "./speech.js";
import { TurnView } from "./turn.js";

let chat = newChat();
let views = [];
let files = [];
let running = null;
let speechModels = [];
let endDictation = null;
const deleted = new Set();

// Runs what the user has asked for, and shows why it failed.
const guarded = (action) => async (event) => {
  $("error").textContent = "";
  try {
    await action(event);
  } catch (error) {
    if (error.name !== "AbortError") $("error").textContent = error.message;
  }
};

// One thing runs at a time, and Stop ends it.
async function run(status, work) {
  if (running) throw new Error("wait for the answer, or stop it");
  running = new AbortController();
  [$("send").textContent, $("status").textContent] = ["Stop", status];
  try {
    await work(running.signal);
  } finally {
    running = null;
    [$("send").textContent, $("status").textContent] = ["Send", ""];
  }
}

async function listModels() {
  const { models } = await (await ask("api/tags")).json();
  const those = (can) => models.filter((one) => one.capabilities.includes(can)).map((one) => one.name);
  const names = those("tools");
  speechModels = those("transcription");
  const last = localStorage.getItem("anybit.model");
  $("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === last)));
  if (!names.length) throw new Error("this server has no model that chats; get one with `anybit pull`");
}

async function listChats() {
  const items = (await savedChats()).map((one) => {
    const forget = guarded(async () => {
      if (!confirm(`Delete "${one.title}"?`)) return;
      deleted.add(one.id);
      if (one.id === chat.id) open(newChat());
      await remove(one);
      await listChats();
    });
    const controls = [button(one.title, () => open(one.id === chat.id ? chat : one)), button("×", forget, { ariaLabel: "Delete" })];
    return element("li", { ariaCurrent: one.id === chat.id }, ...controls);
  });
  $("chats").replaceChildren(...items);
  history.replaceState(null, "", chat.turns.length ? `#${chat.id}` : location.pathname);
  $("export").disabled = $("replay").disabled = !chat.turns.length;
}

function viewOf(turn, index) {
  return new TurnView(turn, {
    edit: (text) => guarded(() => answer(index, { text, files: turn.files }))(),
    regenerate: guarded(() => answer(index, { text: turn.text, files: turn.files })),
    replay: guarded(() => replayTurns([index])),
  });
}

function show(next) {
  chat = next;
  views = chat.turns.map((turn, i) => (views[i]?.turn === turn ? views[i] : viewOf(turn, i)));
  $("log").replaceChildren(...views.map((view) => view.element));
  $("log").scrollTop = $("log").scrollHeight;
}

function open(next) {
  running?.abort();
  show(next);
  $("side").classList.remove("open");
  $("message").focus();
  return listChats();
}

// Puts the turn at `index`, and answers it. Turns after it stay, in the old chat.
function answer(index, turn, unsent = () => {}) {
  return run("Reading…", async (signal) => {
    const before = chat;
    const turns = [...chat.turns.slice(0, index), turn];
    const own = { ...chat, turns, ...(index < chat.turns.length - 1 && { id: newChat().id }) };
    turn.answer = { request: newRequest(chat.system) };
    show(own);
    const view = views[index];
    let saved = 0;
    const grown = () => {
      if (!turn.answer.content && !turn.answer.reasoning) return;
      $("status").textContent = turn.answer.content ? "Writing…" : "Reasoning…";
      view.showAnswer({ growing: true });
      if (Date.now() < saved + 5000) return;
      saved = Date.now();
      save(own).then(listChats, () => {}); // The last try tells of it.
    };
    try {
      view.showAnswer({ growing: true });
      await compute(turn.answer, turns, { signal, grown });
    } finally {
      view.showAnswer();
      if (saved || turn.answer.end !== "stopped") {
        if (!deleted.has(own.id)) await save(own);
      } else {
        if (chat === own) show(before);
        unsent();
      }
      await listChats();
    }
  });
}

function replayTurns(indices) {
  const [own, shown] = [chat, views];
  return run("Replaying…", async (signal) => {
    const seeded = indices.filter((index) => own.turns[index].answer?.request);
    if (!seeded.length) throw new Error("this chat was saved without its seeds, so it cannot be replayed");
    for (const index of seeded) {
      shown[index].showVerdict(await replay(own.turns.slice(0, index + 1), signal));
    }
  });
}

function setFiles(next) {
  files = next;
  const chipOf = (file) => {
    const drop = () => setFiles(files.filter((one) => one !== file));
    return button(`${file.name} ×`, drop, { className: "chip", title: "Remove" });
  };
  $("files").replaceChildren(...files.map(chipOf));
}

function speechModel() {
  if (speechModels.length) return speechModels[0];
  throw new Error("this server has no model for speech; run `anybit pull openai/whisper-base`, and `anybit serve` with no model");
}

async function read(file, signal) {
  if (/^(audio|video)\//.test(file.type)) return { text: await wordsOf(file, speechModel(), signal) };
  if (!/^image\/(?!svg)/.test(file.type)) return (await ask("page/document", file, signal)).json();
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    [reader.onload, reader.onerror] = [() => resolve({ picture: reader.result }), () => reject(reader.error)];
    reader.readAsDataURL(file);
  });
}

function attach(chosen) {
  return run("Reading the file…", async (signal) => {
    for (const file of chosen) {
      const content = await read(file, signal).catch((error) => {
        throw signal.aborted ? error : new Error(`${file.name} cannot be attached: ${error.message}`);
      });
      setFiles([...files, { name: file.name, ...content }]);
    }
  });
}

function dictate() {
  const model = speechModel();
  return run("Listening… Press Microphone again to end.", async (signal) => {
    const done = new Promise((resolve) => (endDictation = signal.onabort = resolve));
    $("speak").ariaPressed = true;
    const recording = await record(done).finally(() => ([endDictation, $("speak").ariaPressed] = [null, false]));
    $("status").textContent = "Writing it down…";
    const words = await wordsOf(recording, model, signal);
    $("message").value = [$("message").value.trimEnd(), words].filter(Boolean).join(" ");
    $("message").focus();
  });
}

// The files that an input has. It is then ready for the same ones again.
function taken(input) {
  const chosen = [...input.files];
  input.value = "";
  return chosen;
}

$("composer").onsubmit = guarded(async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const turn = { text: $("message").value, files };
  if (!turn.text.trim() && !files.length) return;
  $("message").value = "";
  setFiles([]);
  await answer(chat.turns.length, turn, () => {
    $("message").value = turn.text + $("message").value;
    setFiles(turn.files);
  });
});
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("composer").requestSubmit();
};
$("attach").onclick = () => $("attached").click();
$("attached").onchange = guarded(({ target }) => attach(taken(target)));
$("speak").onclick = guarded(() => (endDictation ?? dictate)());
$("message").onpaste = guarded((event) => {
  // An office program copies a text together with a picture of it.
  if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/plain")) return;
  event.preventDefault();
  return attach([...event.clipboardData.files]);
});
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = guarded((event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  return attach([...event.dataTransfer.files]);
});

$("new").onclick = guarded(() => open(newChat()));
$("replay").onclick = guarded(() => replayTurns([...chat.turns.keys()]));
$("import").onclick = () => $("imported").click();
$("imported").onchange = guarded(async ({ target }) => {
  const next = imported(await taken(target)[0].text());
  await save(next);
  await open(next);
});
$("export").onclick = () => {
  const href = URL.createObjectURL(new Blob([exported(chat)], { type: "application/json" }));
  element("a", { href, download: `${chat.title.replace(/[^\p{L}\d]+/gu, "-").slice(0, 40)}.json` }).click();
  URL.revokeObjectURL(href);
};
$("model").onchange = () => localStorage.setItem("anybit.model", $("model").value);
$("key").onchange = guarded(listModels);
$("menu").onclick = () => $("side").classList.add("open");
$("pane").onpointerdown = () => $("side").classList.remove("open");

// It follows a growing answer, unless the reader has scrolled up.
let follows = true;
$("log").onscroll = ({ target }) => (follows = target.scrollHeight - target.scrollTop - target.clientHeight < 60);
new MutationObserver(() => {
  if (follows) $("log").scrollTop = $("log").scrollHeight;
}).observe($("log"), { childList: true, subtree: true });

await guarded(async () => open((await savedChats()).find(({ id }) => `#${id}` === location.hash) ?? chat))();
listModels().catch((error) => ($("error").textContent = error.message));
