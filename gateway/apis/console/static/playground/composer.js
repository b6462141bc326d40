// The message that is being written: its text, its images, and speech that becomes text.

import { $, button, el, fill } from "../shared/dom.js";
import { attempt, whileBusy } from "../shared/forms.js";
import { keepFields } from "../shared/saved.js";
import { can, isUpstream } from "../shared/session.js";
import { chat, keepChat } from "./chat.js";
import { readImage } from "./images.js";
import { chosenModel } from "./settings.js";
import { question } from "./turns.js";
import * as voice from "./voice.js";

export const draft = $("#message");
const [errors, status, picker, speak] = ["#chat-error", "#listening", "#files", "#speak"].map((id) => $(id));

export const hasDraft = () => Boolean(draft.value.trim() || chat.attached.length);

export function takeDraft() {
  const asked = question(draft.value, chat.attached.splice(0));
  draft.value = "";
  showComposer();
  return asked;
}

// It goes before whatever has been written since.
export function returnDraft({ text, images }) {
  draft.value = [text, draft.value].filter(Boolean).join("\n");
  chat.attached.unshift(...images);
  showComposer();
}

export function showComposer() {
  picker.accept = [maySee() && "image/*", voice.canTranscribe() && "audio/*"].filter(Boolean).join();
  $("#attach").hidden = !picker.accept;
  speak.hidden = !voice.canTranscribe();
  fill($("#attachments"), chat.attached.map(attachment));
}

// Only a model whose files are here can be known to be blind.
function maySee() {
  const model = chosenModel();
  return can(model, "vision") || isUpstream(model) || (model && !model.task);
}

function attachment(image) {
  const remove = () => {
    chat.attached.splice(chat.attached.indexOf(image), 1);
    showComposer();
    keepChat();
    draft.focus();
  };
  return el("div", {}, el("img", { src: image.url, alt: image.name }), button("×", remove, { className: "small quiet", ariaLabel: `Remove ${image.name}` }));
}

async function addSpeech(file) {
  fill(status, "Transcribing…");
  try {
    const text = await voice.transcribe(file);
    draft.value = [draft.value.trimEnd(), text].filter(Boolean).join(" ");
    draft.focus();
  } finally {
    fill(status);
  }
}

async function addFile(file) {
  if (/^(audio|video)\//.test(file.type)) {
    if (!voice.canTranscribe()) throw new Error(`This key has no model that can transcribe ${file.name}.`);
    return addSpeech(file);
  }
  const image = await readImage(file);
  if (!maySee()) throw new Error(`This model cannot see images, so ${file.name} was not attached.`);
  chat.attached.push(image);
  showComposer();
  keepChat();
}

// One bad file does not keep the others out.
function addFiles(list) {
  const files = [...list];
  return attempt(errors, async () => {
    const problems = [];
    for (const file of files) await addFile(file).catch((error) => problems.push(error.message));
    if (problems.length) throw new Error(problems.join(" "));
  });
}

async function dictate() {
  const recording = await voice.record(() => {
    speak.ariaBusy = null;
    speak.ariaPressed = "true";
    fill(status, "Recording. Press Speak again to finish.");
  });
  speak.ariaPressed = null;
  await whileBusy(speak, () => addSpeech(recording));
}

keepFields($("#composer"));
speak.onclick = () => (voice.isRecording() ? voice.endRecording() : whileBusy(speak, () => attempt(errors, dictate)));
addEventListener("hashchange", voice.endRecording);
$("#attach").onclick = () => picker.click();
picker.onchange = () => {
  addFiles(picker.files);
  picker.value = "";
};
draft.onpaste = (event) => {
  // An office program copies text together with a picture of it.
  if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/rtf")) return;
  if (!event.clipboardData.types.includes("text/plain")) event.preventDefault();
  addFiles(event.clipboardData.files);
};

const page = $("#page-playground");
page.ondragover = page.ondragleave = page.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  $("#chat").classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop") addFiles(event.dataTransfer.files);
};
draft.onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    $("#composer").requestSubmit();
  }
};
