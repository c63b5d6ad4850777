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

function usageChart(parent, chart) {
  const write = UNITS[chart.unit], lines = Object.entries(chart.lines), style = (at) => LINES[at % LINES.length];
  const keys = lines.map(([name], at) => {
    const sample = element("i");
    sample.style.cssText = `color:var(--${style(at)[0]});border-top-style:${style(at)[2]}`;
    return element("span", "", sample, name);
  });
  const host = Object.assign(element("div", "plot"), { tabIndex: 0, role: "application" });
  host.ariaLabel = `${chart.title} over time. Arrow keys move.`;
  parent.append(element("div", "legend", element("h3", "", chart.title), ...keys), host);

  const tipOf = (at) => [`At ${duration(chart.time_s[at])}`, lines.map(([name, values]) => [name, values[at] === null ? "-" : write(values[at])])];
  const plot = plotIn(host, 180, {
    scales: { x: { time: false }, y: { range: (_, __, high) => [0, chart.unit === "share" ? 1 : 1.1 * high || 1] } },
    axes: [
      axis((x) => duration(x, round), { size: 30, space: 56, incrs: TIME_STEPS, grid: { show: false } }),
      axis((y) => write(y, round), { size: 72, space: 32 }),
    ],
    series: [{}, ...lines.map((_, at) => ({ stroke: () => colour(style(at)[0]), dash: style(at)[1], width: 1.5, points: { show: false } }))],
    cursor: { y: false },
  }, [chart.time_s, ...lines.map(([, values]) => values)]);

  let current = -1;
  const mark = markerIn(plot);
  function move(step) {
    const time = chart.time_s[(current = clamp(current + step, 0, chart.time_s.length - 1))];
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
