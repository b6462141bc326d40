// Builds the page. A string is only ever text.

export const $ = (selector, within = document) => within.querySelector(selector);
export const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];

// Children may be nested in lists, and may be left out with `false` or null.
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const el = (tag, properties = {}, ...children) =>
  fill(Object.assign(document.createElement(tag), properties), children);

export const hint = (...children) => el("p", { className: "hint" }, children);
export const row = (...children) => el("div", { className: "row" }, children);
export const badge = (text, tone = "") => el("span", { className: `badge ${tone}` }, text);
export const notices = (texts) => el("ul", { className: "notice" }, texts.map((text) => el("li", {}, text)));

export function button(text, onclick, properties = {}) {
  const made = el("button", { type: "button", className: "small", ...properties }, text);
  made.onclick = () => onclick(made);
  return made;
}

// The entries of a <dl>. Those with no value are left out.
export function terms(values) {
  const given = Object.entries(values).filter(([, value]) => value);
  return given.map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value)));
}

// Each part is a share of the whole and a class.
export function bar(...parts) {
  const spans = parts.map(([share, className]) => {
    const span = el("span", { className });
    span.style.width = `${100 * share}%`;
    return span;
  });
  return el("span", { className: "bar", ariaHidden: "true" }, spans);
}

export function table(caption, headings, rows) {
  const head = el("tr", {}, headings.map((text) => el("th", { scope: "col" }, text)));
  const body = rows.map((cells) => el("tr", {}, cells.map((cell) => el("td", {}, cell))));
  const frame = { className: "scrolls", role: "group", ariaLabel: caption, tabIndex: 0 };
  return el("div", frame, el("table", {}, el("thead", {}, head), el("tbody", {}, body)));
}

export function say(box, message = "") {
  if (box.textContent !== message) box.textContent = message;
  box.hidden = !message;
}

const drawn = new WeakMap();

// Leaves the box alone, and so the focus and the selection in it, unless `data` has changed.
export function redraw(box, data, draw) {
  const signature = JSON.stringify(data);
  if (drawn.get(box) !== signature) fill(box, draw(data));
  drawn.set(box, signature);
}

// Gives a function that shows items in `box`, each in a view that lasts as long as its id does.
// `create` makes a view, which has an `element` and may have an `update`.
export function listIn(box, create) {
  const views = new Map();
  return (items) => {
    const ids = new Set(items.map(({ id }) => id));
    for (const [id, view] of views) {
      if (ids.has(id)) continue;
      view.element.remove();
      views.delete(id);
    }
    items.forEach((item, at) => {
      if (!views.has(item.id)) views.set(item.id, create(item));
      const view = views.get(item.id);
      view.update?.(item);
      if (box.children[at] !== view.element) box.insertBefore(view.element, box.children[at] ?? null);
    });
  };
}

// Follows text as it grows, unless the reader has scrolled away from its end.
export function following(box, change) {
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (isAtEnd) box.scrollTop = box.scrollHeight;
}
