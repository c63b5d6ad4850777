// Memory, CPU and the device over time. Lines differ by their dashes, since colours mean phases.

const LINES = [["text", [], "solid"], ["accent", [6, 4], "dashed"], ["muted", [2, 3], "dotted"]];
const UNITS = {
  bytes: size,
  cores: (value, write = figure) => `${write(value)} core${value === 1 ? "" : "s"}`,
  share: (value) => `${Math.round(100 * value)}%`,
};
const TIME_STEPS = [
  ...[1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1, 1].flatMap((x) => [x, 2 * x, 5 * x]),
  ...[10, 20, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 604800],
];

// A line at each mark, with its words on the side that has more room.
function drawMarks(plot, marks) {
  const { ctx, bbox } = plot, pixel = devicePixelRatio;
  ctx.save();
  Object.assign(ctx, { font: `600 ${11 * pixel}px sans-serif`, textBaseline: "bottom", fillStyle: colour("bad") });
  marks.forEach(([step, text], row) => {
    const x = clamp(plot.valToPos(step, "x", true), bbox.left, bbox.left + bbox.width), isLate = x > bbox.left + bbox.width / 2;
    ctx.fillRect(x - pixel, bbox.top, 2 * pixel, bbox.height);
    ctx.textAlign = isLate ? "right" : "left";
    ctx.fillText(text, x + (isLate ? -5 : 5) * pixel, bbox.top + bbox.height - (3 + 13 * row) * pixel);
  });
  ctx.restore();
}

function usageChart(parent, chart) {
  const write = UNITS[chart.unit], lines = Object.entries(chart.lines), style = (at) => LINES[at % LINES.length];
  const keys = lines.map(([name], at) => {
    const sample = element("i");
    sample.style.cssText = `color:var(--${style(at)[0]});border-top-style:${style(at)[2]}`;
    return element("span", "", sample, name);
  });
  const host = Object.assign(element("div", "plot"), { tabIndex: 0, role: "application" });
  const isByStep = chart.steps.length > 0, xs = isByStep ? chart.steps : chart.time_s;
  const marked = chart.marks.map(([step, text]) => ` At step ${count(Math.floor(step))}: ${text}.`).join("");
  host.ariaLabel = `${chart.title} over ${isByStep ? "steps" : "time"}.${marked} Arrow keys move.`;
  parent.append(element("div", "legend", element("h3", "", chart.title), ...keys), host);

  const tipOf = (at) => [`At ${isByStep ? `step ${count(Math.floor(xs[at]))}` : duration(xs[at])}`, lines.map(([name, values]) => [name, values[at] === null ? "-" : write(values[at])])];
  const plot = plotIn(host, 180, {
    scales: { x: { time: false }, y: { range: (_, __, high) => [0, chart.unit === "share" ? 1 : 1.1 * high || 1] } },
    axes: [
      isByStep
        ? axis((x) => (x ? count(x) : "step 0"), { size: 30, space: 56, incrs: WHOLE_STEPS, grid: { show: false } })
        : axis((x) => duration(x, round), { size: 30, space: 56, incrs: TIME_STEPS, grid: { show: false } }),
      axis((y) => write(y, round), { size: 72, space: 32 }),
    ],
    series: [{}, ...lines.map((_, at) => ({ stroke: () => colour(style(at)[0]), dash: style(at)[1], width: 1.5, points: { show: false } }))],
    cursor: { y: false },
    hooks: { draw: [(drawn) => drawMarks(drawn, chart.marks)] },
  }, [xs, ...lines.map(([, values]) => values)]);

  let current = -1;
  const mark = markerIn(plot);
  function move(step) {
    const time = xs[(current = clamp(current + step, 0, xs.length - 1))];
    showTipAt(mark([time, time], [0, plot.scales.y.max]), ...tipOf(current));
  }
  plot.over.addEventListener("mousemove", (event) => {
    showTip(event.clientX, event.clientY, ...tipOf(plot.valToIdx(valuesAt(plot, event)[0])));
  });
  onKeys(host, { ArrowLeft: () => move(-1), ArrowRight: () => move(1), Home: () => move(-Infinity), End: () => move(Infinity) });
  return plot;
}

function usageSection(section, tracks) {
  const picker = section.querySelector(".track"), host = section.querySelector(".charts");
  let plots = [];
  function open() {
    const { charts } = tracks[picker?.selectedIndex ?? 0];
    plots.forEach((plot) => plot.destroy());
    host.replaceChildren(...charts.map(() => element("div")));
    plots = charts.map((chart, at) => usageChart(host.children[at], chart));
  }
  picker?.addEventListener("change", open);
  open();
}
