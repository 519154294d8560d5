import { offerChanges } from "./changes.js";
import { drawCharts } from "./charts.js";
import { offerCopying } from "./copy.js";
import { offerExports } from "./exports.js";
import { keepFresh } from "./refresh.js";
import { labelCells } from "./tables.js";

const theme = document.getElementById("theme");
theme.value = document.documentElement.dataset.theme;
theme.addEventListener("change", () => {
  localStorage.setItem("fallow.theme", theme.value);
  document.documentElement.dataset.theme = theme.value;
  drawCharts();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);

labelCells(document);
keepFresh();
offerChanges();
offerCopying();
offerExports();
drawCharts();
