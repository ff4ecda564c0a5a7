// Draws a report's charts, and sorts its tables. All text from a run arrives as JSON or as escaped HTML.
"use strict";

const axis = document.getElementById("axis");
const logarithmic = document.getElementById("logarithmic");
const charts = [...document.querySelectorAll(".chart")].map((holder) => ({
  holder,
  traces: JSON.parse(holder.dataset.traces),
}));

function draw({ holder, traces }) {
  const layout = {
    font: { family: "system-ui, sans-serif", size: 14 },
    margin: { l: 70, r: 20, t: 30, b: 50 },
    xaxis: { title: { text: axis.selectedOptions[0].textContent }, zeroline: false },
    yaxis: { type: logarithmic.checked ? "log" : "linear", zeroline: false },
    hovermode: "x unified",
    hoverlabel: { namelength: -1 },
    showlegend: true,
    legend: { tracegroupgap: 0, orientation: holder.clientWidth < 800 ? "h" : "v", y: holder.clientWidth < 800 ? -0.2 : 1 },
  };
  const lines = traces.map((trace) => ({ ...trace, x: trace.xs[axis.value] }));
  const buttons = [["zoom2d", "pan2d", "autoScale2d", "toImage"]];
  Plotly.react(holder, lines, layout, { responsive: true, displaylogo: false, modeBarButtons: buttons });
}

function sortBy(header) {
  const table = header.closest("table");
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of table.tHead.rows[0].cells) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";

  const compare = (first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[header.cellIndex]);
    if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent; // empty cells stay last
    if (a.dataset.value && b.dataset.value) return sign * (a.dataset.value - b.dataset.value);
    return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  };
  table.tBodies[0].append(...[...table.tBodies[0].rows].sort(compare));
}

for (const header of document.querySelectorAll("th")) header.addEventListener("click", () => sortBy(header));
for (const control of [axis, logarithmic]) control.addEventListener("change", () => charts.forEach(draw));
charts.forEach(draw);
