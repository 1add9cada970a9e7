// What the page asks of the server.
import { $ } from "./elements.js";

export async function ask(path, body, signal) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { authorization: `Bearer ${$("key").value}` },
    body: body instanceof Blob || body instanceof FormData ? body : JSON.stringify(body),
    signal,
  }).catch((error) => {
    throw error instanceof TypeError ? new Error("the server does not answer") : error;
  });
  if (response.status === 401) $("key").hidden = false;
  if (response.ok) return response;
  const { error } = await response.json();
  throw new Error(error.message ?? error);
}

export async function* chunks(body, signal) {
  const response = await ask("api/chat", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let read, rest = ""; !(read = await reader.read()).done; ) {
      const lines = (rest + read.value).split("\n");
      rest = lines.pop();
      for (const chunk of lines.map((line) => JSON.parse(line))) {
        if (chunk.error) throw new Error(chunk.error);
        yield chunk;
      }
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}
