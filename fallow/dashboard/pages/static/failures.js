// Why a request failed, in words.

const BY_STATUS = {
  401: "You are no longer signed in.",
  403: "You may not see this.",
  429: "There have been too many requests.",
  500: "Fallow failed; its log says why.",
};
const BEHIND_A_PROXY = [502, 503, 504];

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : ".");

// For a request that threw.
export const whyUnanswered = (error) =>
  error.name === "TimeoutError" ? "Fallow took too long to answer." : "Fallow cannot be reached.";

// Fallow's own answers name their cause, in JSON or on an error page. A proxy's have only a status.
export function whyRefused({ status, headers, type }, body) {
  if (type === "opaqueredirect") return BY_STATUS[401];
  const cause = headers.get("Content-Type")?.includes("json") ? causeInJson(body) : causeOnPage(body);
  if (typeof cause === "string") return sentence(cause);
  if (BEHIND_A_PROXY.includes(status)) return "Fallow is not answering the proxy in front of it.";
  return BY_STATUS[status] ?? `Something other than Fallow answered, with status ${status}.`;
}

const causeOnPage = (body) => new DOMParser().parseFromString(body, "text/html").querySelector("#page #cause")?.textContent;

function causeInJson(body) {
  try {
    return JSON.parse(body).error;
  } catch {
    return undefined;
  }
}
