// Forms, dialogs and buttons that call the server.

import { $, el, fill, redraw, say } from "./dom.js";

// Runs `work`, and shows in `box` why it failed. Being stopped is no failure.
export async function attempt(box, work) {
  say(box);
  try {
    await work();
  } catch (error) {
    if (error.name !== "AbortError") say(box, error.message);
  }
}

// Unlike `disabled`, this lets the button keep the focus.
export async function whileBusy(button, work) {
  if (button.ariaBusy) return;
  button.ariaBusy = "true";
  try {
    await work();
  } finally {
    button.ariaBusy = null;
  }
}

// `submit` gets the form's fields. The dialog closes if it succeeds.
export function openForm(dialog, submit) {
  const form = $("form", dialog);
  const [box, primary] = [$(".error", form), $(".primary", form)];
  // The dialog may be dismissed and opened anew before the server has answered.
  const onsubmit = (event) => {
    event.preventDefault();
    whileBusy(primary, () =>
      attempt(box, async () => {
        await submit(form.elements);
        if (form.onsubmit === onsubmit) dialog.close();
      }),
    );
  };
  form.reset();
  form.onsubmit = onsubmit;
  primary.ariaBusy = null;
  say(box);
  dialog.showModal();
  return form.elements;
}

// Runs `work` if the user presses `verb`.
export function confirm(question, verb, body, work) {
  const dialog = $("#confirm-dialog");
  fill($("h2", dialog), question);
  fill($(".primary", dialog), verb);
  fill($("#confirm-body"), body);
  openForm(dialog, work);
}

export function numbersOf(fields) {
  const given = [...fields].filter((field) => field.type === "number" && field.value !== "");
  return Object.fromEntries(given.map((field) => [field.name, field.valueAsNumber]));
}

// A choice that is no longer offered stays and says so, since another must not be used unasked.
export function offer(select, values) {
  const chosen = select.value || select.dataset.saved;
  const lost = chosen && !values.includes(chosen) ? [chosen] : [];
  redraw(select, [values, lost], () => [
    values.map((value) => el("option", { value }, value)),
    lost.map((value) => el("option", { value }, `${value} (not available)`)),
  ]);
  if (chosen) select.value = chosen;
}

export async function copy(button, source) {
  // Only a secure page has the clipboard, and a server on a local network is often not one.
  if (navigator.clipboard) await navigator.clipboard.writeText(source.textContent);
  else {
    getSelection().selectAllChildren(source);
    document.execCommand("copy");
  }
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
