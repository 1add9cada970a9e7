// From the microphone or a recording to words.
import { ask } from "./server.js";

export async function wordsOf(recording, model, signal) {
  const form = new FormData();
  form.append("file", recording);
  form.append("model", model);
  const { text } = await (await ask("v1/audio/transcriptions", form, signal)).json();
  if (!text) throw new Error("no speech was heard");
  return text;
}

// It listens until `done` is settled. The microphone is then off again.
export async function record(done) {
  if (!navigator.mediaDevices) throw new Error("a browser gives the microphone only to localhost, or over HTTPS");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  try {
    const recorder = new MediaRecorder(stream);
    const recorded = new Promise((resolve) => (recorder.ondataavailable = ({ data }) => resolve(data)));
    recorder.start();
    await Promise.race([done, recorded]);
    recorder.stop();
    return await recorded;
  } finally {
    for (const track of stream.getTracks()) track.stop();
  }
}
