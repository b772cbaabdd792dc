const charts = [...document.querySelectorAll(".chart")];
const axis = { gridcolor: "#eceff2", zeroline: false, automargin: true, exponentformat: "B" };

const boxes = new Map([...document.querySelectorAll(".shows-run")].map((box) => [Number(box.value), box]));
const isShown = (trace) => boxes.get(trace.meta)?.checked ?? true;

for (const chart of charts) {
  const { data, xTitle, xAxis, yAxis } = JSON.parse(document.getElementById(`${chart.id}-figure`).textContent);
  const layout = {
    margin: { l: 10, r: 10, t: 10, b: 10 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#59636e" },
    showlegend: data.some((trace) => trace.showlegend),
    hovermode: "closest",
    xaxis: { ...axis, title: { text: xTitle, standoff: 6 }, ...xAxis },
    yaxis: { ...axis, minorloglabels: "complete", ...yAxis },
    // The chart's floor and ceiling, for restarts, skipped steps, spikes and rollbacks.
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
  const buttons = [["toImage", "resetScale2d"]];
  for (const trace of data) trace.visible = isShown(trace);
  Plotly.newPlot(chart, data, layout, { responsive: true, displaylogo: false, modeBarButtons: buttons });
}

for (const box of boxes.values()) {
  box.addEventListener("change", () => {
    for (const chart of charts) {
      Plotly.restyle(chart, { visible: chart.data.map(isShown) });
    }
  });
}

document.getElementById("logarithmic")?.addEventListener("change", ({ target }) => {
  for (const chart of charts.filter(({ id }) => id.startsWith("loss"))) {
    Plotly.relayout(chart, { "yaxis.type": target.checked ? "log" : "linear", "yaxis.autorange": true });
  }
});
