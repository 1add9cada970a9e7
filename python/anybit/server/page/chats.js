// Chats, as the browser keeps them and as they are exported.
//
// A chat is { id, title, updated, turns }, with a `system` prompt of its own if it was imported. A
// turn is { text, files, answer }. A file has a `name`, and its `text` or, as a data: URL, its
// `picture`. An answer has its `content` and `reasoning`, and in `request` all else that it depends
// on, the seed too.

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("anybit", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("chats", { keyPath: "id" });
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

async function withStore(use) {
  const transaction = (await database).transaction("chats", "readwrite");
  const request = use(transaction.objectStore("chats"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(new Error(`the browser cannot keep chats: ${transaction.error}`));
  });
}

export const random = () => crypto.getRandomValues(new Uint32Array(1))[0];
export const newChat = (turns = []) => ({ id: `${Date.now()}-${random()}`, turns });
export const savedChats = async () =>
  (await withStore((store) => store.getAll())).sort((a, b) => b.updated - a.updated);
export const remove = (chat) => withStore((store) => store.delete(chat.id));

// If another tab has saved this chat since it was read, it goes on under a new id.
export async function save(chat) {
  const [{ text, files }] = chat.turns;
  chat.title = (text.trim() || files[0]?.name || "Chat").slice(0, 80);
  await withStore((store) => {
    const reading = store.get(chat.id);
    reading.onsuccess = () => {
      if (reading.result && reading.result.updated !== chat.updated) chat.id = newChat().id;
      chat.updated = Date.now();
      store.put(chat);
    };
    return reading;
  });
}

const withParts = (text, urls) => ({
  content: [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }],
});
export const withImages = (content, urls) => ({ content, images: urls.map((url) => url.split(",")[1]) });

// `withPictures` spells a message that has some: as OpenAI does, or as Ollama does.
export function messagesOf(turns, system, withPictures = withParts) {
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const { text, files, answer } of turns) {
    const urls = files.flatMap((file) => file.picture ?? []);
    const texts = files.filter((file) => !file.picture).map((file) => `${file.name}:\n${file.text.trimEnd()}`);
    const content = [...texts, text].filter(Boolean).join("\n\n");
    messages.push({ role: "user", ...(urls.length ? withPictures(content, urls) : { content }) });
    const reasoning = answer?.reasoning ? { reasoning_content: answer.reasoning } : {};
    if (answer) messages.push({ role: "assistant", content: answer.content, ...reasoning });
  }
  return messages;
}

// `anybit chat` loads its `messages`.
export function exported({ turns, system }) {
  const messages = messagesOf(turns, turns.at(-1).answer?.request?.system ?? system);
  const lean = (key, value) => (key === "scores" ? undefined : value);
  return JSON.stringify({ version: 1, messages, turns }, lean, 1);
}

function turnOf(content) {
  if (!Array.isArray(content)) return { text: content, files: [] };
  const [texts, pictures] = [true, false].map((is) => content.filter(({ type }) => (type === "text") === is));
  const files = pictures.map((part) => ({ name: "picture", picture: part.image_url.url }));
  return { text: texts.map((part) => part.text).join("\n\n"), files };
}

function turnsOf(messages) {
  const turns = [];
  for (const { role, content, reasoning_content: reasoning = "" } of messages) {
    if (role === "user") turns.push(turnOf(content));
    else if (role === "assistant" && !turns.at(-1).answer) turns.at(-1).answer = { content, reasoning };
    else if (role !== "system") throw new Error();
  }
  return turns;
}

// It also takes what `anybit chat` saves.
export function imported(text) {
  try {
    const { messages, turns = turnsOf(messages) } = JSON.parse(text);
    const contentOf = ({ text, picture }) => (picture ? picture.startsWith("data:image/") && picture : text);
    const texts = turns.flatMap(({ text, files, answer = { content: "", reasoning: "" } }) =>
      [text, answer.content, answer.reasoning, ...files.flatMap((file) => [file.name, contentOf(file)])]);
    if (!texts.length || texts.some((one) => typeof one !== "string")) throw new Error();
    return { ...newChat(turns), system: messages.find(({ role }) => role === "system")?.content };
  } catch {
    throw new Error("that file is no saved chat of questions and answers");
  }
}
