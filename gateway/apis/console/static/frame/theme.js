// Light or dark: as the system says, until the button is pressed.

import { $ } from "../shared/dom.js";

const STORED = "hearthgate-theme";
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function applyTheme() {
  const theme = localStorage.getItem(STORED) ?? (prefersDark.matches ? "dark" : "light");
  document.documentElement.dataset.theme = theme;
  $("#theme").textContent = theme === "dark" ? "Light theme" : "Dark theme";
}

$("#theme").onclick = () => {
  localStorage.setItem(STORED, document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  applyTheme();
};
prefersDark.onchange = applyTheme;
applyTheme();
