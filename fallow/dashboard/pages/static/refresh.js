// Loads the page again in place: on a timer, at a button, and for links and forms that stay on it.

import { drawCharts } from "./charts.js";
import { whyRefused, whyUnanswered } from "./failures.js";
import { morph } from "./morph.js";
import { labelCells } from "./tables.js";

const PATIENCE_MS = 20_000;
const OLD_AFTER_MS = 120_000; // past the time of the next refresh

const byId = (id) => document.getElementById(id);
const intervalSeconds = () => localStorage.getItem("fallow.refresh") ?? "30";
const intervalMs = () => 1000 * Number(intervalSeconds());

let loadedAt = Date.now();
let underWay, timer;

export async function refresh() {
  underWay?.abort();
  const mine = (underWay = new AbortController());
  clearTimeout(timer);
  byId("main").ariaBusy = "true";
  const problem = await load(AbortSignal.any([mine.signal, AbortSignal.timeout(PATIENCE_MS)]));
  if (mine.signal.aborted) return; // a later one has taken over
  byId("main").ariaBusy = null;
  if (problem && byId("unreachable")) {
    byId("unreachable").querySelector("span").textContent = problem;
    byId("unreachable").hidden = false;
    byId("old").hidden = true;
  }
  schedule();
}

// Gives what went wrong, if anything did.
async function load(signal) {
  let response, text;
  try {
    response = await fetch(location.href, { signal, redirect: "manual" });
    text = await response.text();
  } catch (error) {
    return whyUnanswered(error);
  }
  if (response.type === "opaqueredirect") return location.reload(); // to sign in again, here or at a proxy
  const fresh = new DOMParser().parseFromString(text, "text/html").getElementById("page");
  if (!fresh || response.status >= 500) return whyRefused(response, text);
  labelCells(fresh);
  keepingFocus(() => morph(byId("page"), fresh));
  loadedAt = Date.now();
  showInterval();
  drawCharts();
}

// A row that has moved is replaced, so the focus follows its control to the new place.
function keepingFocus(change) {
  const focused = document.activeElement;
  change();
  if (focused.isConnected) return;
  const twin = byId(focused.id) ?? [...document.links].find((each) => each.href === focused.href);
  (twin ?? byId("main")).focus({ preventScroll: true });
}

function showInterval() {
  if (byId("interval")) byId("interval").value = intervalSeconds(); // an error page has none
}

function schedule() {
  clearTimeout(timer);
  if (intervalMs() && !document.hidden) timer = setTimeout(refresh, intervalMs());
}

async function go(url) {
  if (url.href !== location.href) history.pushState(null, "", url);
  await refresh();
  if (url.hash) byId(url.hash.slice(1))?.scrollIntoView({ block: "nearest" });
}

// After a link or the back button, the filters must show what the address says.
const resetFilters = () => document.querySelectorAll("form.filter").forEach((form) => form.reset());

export function keepFresh() {
  if (!byId("interval")) return;
  showInterval();
  schedule();

  document.addEventListener("click", (event) => {
    if (event.target.closest("#refresh, #retry")) refresh();
    const link = event.target.closest("#page a:not([href^='#'])");
    if (link?.pathname !== location.pathname || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(new URL(link.href)).then(resetFilters);
  });
  document.addEventListener("change", ({ target }) => {
    if (target.id === "interval") {
      localStorage.setItem("fallow.refresh", target.value);
      schedule();
    }
    if (target.matches(".filter select")) target.form.requestSubmit();
  });
  document.addEventListener("input", ({ target }) => {
    const isFiltering = new URL(location.href).searchParams.has(target.name);
    if (target.matches(".filter [type=search]") && !target.value.trim() && isFiltering) target.form.requestSubmit();
  });
  document.addEventListener("submit", (event) => {
    if (!event.target.matches(".filter")) return;
    event.preventDefault();
    const url = new URL(location.pathname + location.search, location.href);
    for (const [name, value] of new FormData(event.target)) {
      if (value.trim()) url.searchParams.set(name, value);
      else url.searchParams.delete(name);
    }
    go(url);
  });
  document.addEventListener("visibilitychange", () => (!document.hidden && intervalMs() ? refresh() : schedule()));
  window.addEventListener("popstate", () => refresh().then(resetFilters));
  setInterval(() => {
    const isOld = Date.now() - loadedAt > intervalMs() + OLD_AFTER_MS;
    byId("old")?.toggleAttribute("hidden", !isOld || !byId("unreachable").hidden);
  }, 10_000);
}
