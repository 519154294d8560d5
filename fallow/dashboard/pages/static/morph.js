// Brings a part of the page up to date in place. Elements that stay keep their scroll position.
// One with `data-keep` is a script's to fill.

export function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) {
    old.replaceWith(fresh);
  } else if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
  } else if (old.dataset.chart && fresh.dataset.chart) {
    old.ariaLabel = fresh.ariaLabel;
    old.dataset.chart = fresh.dataset.chart; // the rest of it is plotly's
  } else if (!old.hasAttribute("data-keep")) {
    copyAttributes(old, fresh);
    const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
    freshes.forEach((child, index) => (olds[index] ? morph(olds[index], child) : old.append(child)));
    olds.slice(freshes.length).forEach((child) => child.remove());
  }
}

function copyAttributes(old, fresh) {
  if (old.nodeName === "DETAILS") fresh.open = old.open; // the reader's choice
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
}
