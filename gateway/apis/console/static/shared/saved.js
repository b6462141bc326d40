// Keeps what was typed and received through a reload. It lasts as long as the tab.

const PREFIX = "hearthgate-";
let isForgotten = false;

export const load = (name) => JSON.parse(sessionStorage.getItem(PREFIX + name));

// False if the browser has no room for it.
export function save(name, value) {
  try {
    if (!isForgotten) sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

// The key goes too.
export function forgetAll() {
  isForgotten = true;
  sessionStorage.clear();
}

// A <select> that has no options yet gets its value from `offer`.
export function keepFields(form) {
  const fields = [...form.elements].filter((field) => field.name);
  const saved = load(form.id) ?? {};
  for (const field of fields.filter(({ name }) => name in saved)) {
    field.value = saved[field.name];
    if (field.options?.length === 0) field.dataset.saved = saved[field.name];
  }
  const keep = () => save(form.id, Object.fromEntries(fields.map((f) => [f.name, f.value || (f.dataset.saved ?? "")])));
  form.addEventListener("input", keep);
  addEventListener("pagehide", keep);
}
