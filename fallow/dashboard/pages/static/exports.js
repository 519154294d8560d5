// A link with `data-export` is fetched in place, so that its progress or failure is told beside it.

import { whyRefused, whyUnanswered } from "./failures.js";

const KEPT_MS = 60_000; // by then the browser has begun to save the file

const underWay = new Set();

export function offerExports() {
  document.addEventListener("click", async (event) => {
    const link = event.target.closest("a[data-export]");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    const [url, title] = [link.href, link.textContent];
    if (underWay.has(url)) return;
    underWay.add(url);
    const line = document.createElement("p");
    const lines = document.getElementById("exporting");
    lines.querySelectorAll(".danger").forEach((each) => each.remove());
    lines.append(Object.assign(line, { className: "notice", textContent: `${title} is being written.` }));
    const problem = await download(url);
    underWay.delete(url);
    if (!problem) return line.remove();
    Object.assign(line, { className: "notice danger", textContent: `${title} was not exported. ${problem}` });
    line.scrollIntoView({ block: "nearest" });
  });
}

// Gives what went wrong, if anything did.
async function download(url) {
  try {
    const response = await fetch(url, { redirect: "manual" });
    const name = response.headers.get("Content-Disposition")?.match(/filename="(.*)"/)?.[1];
    if (!response.ok || !name) return whyRefused(response, await response.text());
    const href = URL.createObjectURL(await response.blob());
    Object.assign(document.createElement("a"), { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), KEPT_MS);
  } catch (error) {
    return whyUnanswered(error);
  }
}
