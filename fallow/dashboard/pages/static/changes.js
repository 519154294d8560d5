// The dialogs that change something. They lie outside the part of the page that a refresh replaces.
//
// A button names its dialog in `data-dialog`, and gives in `data-values` what the dialog's fields and
// `data-text` elements start with. The fields go to the API as JSON.

import { refresh } from "./refresh.js";

const PATIENCE_MS = 30_000; // longer than Fallow waits for the control topic
const READ_BACK_MS = 3000; // by then the dashboard has read the request from that topic

export function offerChanges() {
  document.addEventListener("click", ({ target }) => {
    const opener = target.closest("[data-dialog]");
    if (opener) open(opener);
    if (target.closest("[data-close]")) target.closest("dialog").close();
    if (target.closest("#feedback button")) tell("");
  });
  for (const form of document.querySelectorAll("dialog form")) form.addEventListener("submit", submit);
}

function open(opener) {
  const dialog = document.getElementById(opener.dataset.dialog);
  const values = JSON.parse(opener.dataset.values);
  const form = dialog.querySelector("form");
  form.reset();
  tell("");
  for (const field of form.elements) if (field.name in values) field.value = values[field.name];
  for (const slot of form.querySelectorAll("[data-text]")) slot.textContent = values[slot.dataset.text];
  form.querySelector("[role=alert]").hidden = true;
  dialog.onclose = () => document.getElementById(opener.id)?.focus(); // a refresh may have replaced the button
  dialog.showModal();
}

async function submit(event) {
  event.preventDefault();
  const form = event.target;
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  const answer = await post(form);
  form.ariaBusy = null;
  const dialog = form.closest("dialog");
  if (answer.error && dialog.open) {
    Object.assign(form.querySelector("[role=alert]"), { textContent: sentence(answer.error), hidden: false });
  } else {
    dialog.close();
    tell(sentence(answer.error ?? answer.message));
  }
  refresh();
  setTimeout(refresh, READ_BACK_MS);
}

async function post(form) {
  const fields = [...form.elements].filter((field) => field.name);
  const body = fields.map(({ name, value, dataset }) => [name, "number" in dataset ? Number(value) : value]);
  try {
    const response = await fetch(form.getAttribute("action"), {
      method: "POST",
      headers: { "Content-Type": "application/json", "X-CSRF-Token": document.getElementById("page").dataset.csrf },
      body: JSON.stringify(Object.fromEntries(body)),
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    return await response.json();
  } catch {
    return { error: "Fallow did not answer, so this may or may not have arrived. The log of actions will say." };
  }
}

const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : ".");

function tell(message) {
  document.querySelector("#feedback p").textContent = message;
}
