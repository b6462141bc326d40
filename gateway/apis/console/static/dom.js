// Builds the page. A string is only ever text.

export const $ = (selector, within = document) => within.querySelector(selector);

export function el(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export const hint = (...children) => el("p", { className: "hint" }, ...children);
export const badge = (text, tone = "") => el("span", { className: `badge ${tone}` }, text);
export const count = (number) => number.toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const joined = (...parts) => parts.filter(Boolean).join(" · ");

export function figures(values) {
  return Object.entries(values).map(([name, value]) =>
    el("div", {}, el("dt", {}, name), el("dd", {}, value)),
  );
}

// Each part is a share of the whole and a class.
export function bar(...parts) {
  const spans = parts.map(([share, className]) => {
    const span = el("span", { className });
    span.style.width = `${100 * share}%`;
    return span;
  });
  return el("div", { className: "bar", ariaHidden: "true" }, spans);
}

export function say(box, message = "") {
  if (box.textContent !== message) box.textContent = message;
  box.hidden = !message;
}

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
  const box = $(".error", form);
  form.reset();
  say(box);
  form.onsubmit = (event) => {
    event.preventDefault();
    whileBusy($(".primary", form), () =>
      attempt(box, async () => {
        await submit(form.elements);
        dialog.close();
      }),
    );
  };
  dialog.showModal();
  return form.elements;
}

export function numbersOf(fields) {
  const given = [...fields].filter((field) => field.type === "number" && field.value !== "");
  return Object.fromEntries(given.map((field) => [field.name, field.valueAsNumber]));
}

export function parseSchema(text) {
  try {
    return JSON.parse(text.trim());
  } catch (error) {
    throw new Error(`The schema is not valid JSON: ${error.message}`);
  }
}

// Follows text as it grows, unless the reader has scrolled away from its end.
export function following(box, change) {
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (isAtEnd) box.scrollTop = box.scrollHeight;
}
