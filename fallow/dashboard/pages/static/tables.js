// Tells each cell of its column, so that on a phone the style sheet can show a row as a small card.
//
// A table takes part if one of its headings has the class `main`. That column stands beside the first, and
// the others follow with their headings as labels. One that is `plain` needs no label, and one that is
// `minor` is left out.

const ROLES = ["main", "plain", "minor"];

export function labelCells(root) {
  for (const table of root.querySelectorAll("table:has(th.main)")) {
    const headings = [];
    for (const [heading, column] of withColumns(table.tHead)) headings[column] = heading; // the lowest stays
    for (const section of [...table.tBodies, table.tFoot ?? []].flat()) {
      for (const [cell, column] of withColumns(section)) label(cell, headings[column], column);
    }
  }
}

function label(cell, heading, column) {
  const isEmpty = ["", "–"].includes(cell.textContent.trim()) && !cell.querySelector("svg");
  const role = ROLES.find((each) => heading.classList.contains(each));
  cell.dataset.role = column === 0 ? "first" : isEmpty && role !== "main" ? "minor" : (role ?? "");
  if (!heading.querySelector(".unseen")) cell.dataset.label = heading.dataset.label ?? heading.textContent.trim();
}

function* withColumns(section) {
  const freeFromRow = []; // by column
  for (const [index, row] of [...section.rows].entries()) {
    let column = 0;
    for (const cell of row.cells) {
      while (freeFromRow[column] > index) column++;
      yield [cell, column];
      for (let spanned = 0; spanned < cell.colSpan; spanned++) freeFromRow[column++] = index + cell.rowSpan;
    }
  }
}
