// Speech to text for the message, and a reply read aloud.

import { call, send } from "../shared/api.js";
import { $, el, redraw } from "../shared/dom.js";
import { offer } from "../shared/forms.js";
import { can, idsOf, modelNamed, session } from "../shared/session.js";
import { form } from "./settings.js";

// A passage is fetched while the one before it plays, so a long reply starts as soon as a short one.
const PASSAGE_CHARACTERS = 300;

const { transcriber, speaker, voice } = form.elements;
let recorder = null;
let reading = null;

export const canTranscribe = () => Boolean(modelNamed(transcriber.value));
export const canSpeak = () => Boolean(modelNamed(speaker.value));

export function showVoices() {
  for (const [select, capability] of [[transcriber, "transcription"], [speaker, "speech"]]) {
    offer(select, idsOf(session.models.filter((model) => can(model, capability))));
  }
  // Every model answers to OpenAI's names for voices.
  const voices = canSpeak() ? (modelNamed(speaker.value).voices ?? ["alloy"]) : [];
  const chosen = voice.value || voice.dataset.saved;
  redraw(voice, voices, () => voices.map((name) => el("option", { selected: name === chosen }, name)));
  for (const select of [transcriber, speaker, voice]) select.closest("label").hidden = !select.value;
  $("#voice-settings").hidden = !transcriber.value && !speaker.value;
}

export async function transcribe(file) {
  const body = new FormData();
  body.set("model", transcriber.value);
  body.set("file", file);
  const text = (await call("v1/audio/transcriptions", { body })).text.trim();
  if (!text) throw new Error("No speech was heard.");
  return text;
}

// Gives the recording once `endRecording` is called.
export async function record(onStart) {
  if (!navigator.mediaDevices) {
    throw new Error("A browser gives the microphone only to HTTPS pages and to localhost. Attach a recording instead.");
  }
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    throw new Error(`The microphone cannot be used: ${error.message}`);
  });
  try {
    recorder = new MediaRecorder(stream);
    const ended = new Promise((resolve) => (recorder.ondataavailable = resolve));
    recorder.start();
    onStart();
    const { data } = await ended;
    // Some servers tell a file's format by its name.
    return new File([data], `speech.${data.type.match(/\/(\w+)/)?.[1] ?? "webm"}`, { type: data.type });
  } finally {
    recorder = null;
    for (const track of stream.getTracks()) track.stop();
  }
}

export const isRecording = () => Boolean(recorder);
export const endRecording = () => recorder?.stop();
export const stopReading = () => reading?.abort();

export async function readAloud(text) {
  stopReading();
  const { signal } = (reading = new AbortController());
  let playing = null;
  for (const input of passagesOf(text)) {
    const body = { model: speaker.value, voice: voice.value, input };
    const [sound] = await Promise.all([send("v1/audio/speech", { body, signal }).then((reply) => reply.blob()), playing]);
    playing = play(sound, signal);
  }
  await playing;
}

function passagesOf(text) {
  const passages = [""];
  for (const { segment } of new Intl.Segmenter([], { granularity: "sentence" }).segment(text)) {
    if (passages.at(-1).length + segment.length > PASSAGE_CHARACTERS) passages.push("");
    passages[passages.length - 1] += segment;
  }
  return passages.filter((passage) => /[\p{L}\p{N}]/u.test(passage));
}

async function play(sound, signal) {
  signal.throwIfAborted();
  const audio = new Audio(URL.createObjectURL(sound));
  try {
    await new Promise((resolve, reject) => {
      audio.onended = resolve;
      audio.onerror = () => reject(new Error("This browser cannot play the speech."));
      signal.onabort = () => reject(signal.reason);
      audio.play().catch(reject);
    });
  } finally {
    audio.pause();
    URL.revokeObjectURL(audio.src);
  }
}
