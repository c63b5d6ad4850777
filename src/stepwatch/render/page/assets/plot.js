// What the charts share: axes, sizing, the theme, and zooming.

const WHOLE_STEPS = [1, 10, 100, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8].flatMap((x) => [x, 2 * x, 5 * x]);

function axis(write, more = {}) {
  return {
    stroke: () => colour("muted"),
    font: `12px ${getComputedStyle(document.body).fontFamily}`,
    grid: { stroke: () => colour("line"), width: 1 },
    ticks: { show: false },
    values: (_, ticks) => ticks.map(write),
    ...more,
  };
}

// The ticks of steps or ranks lie in the middle of their cells.
function countingAxis(write, more = {}) {
  const splits = (_, __, low, high, step) => {
    const ticks = [];
    for (let at = Math.ceil((low - 0.5) / step) * step; at + 0.5 <= high; at += step) ticks.push(at + 0.5);
    return ticks;
  };
  return axis((at) => write(Math.floor(at)), { incrs: WHOLE_STEPS, splits, grid: { show: false }, ...more });
}

function plotIn(host, height, options, data) {
  const sized = () => ({ width: Math.max(200, host.clientWidth), height });
  const plot = new uPlot({ ...sized(), legend: { show: false }, padding: [12, 20, 0, 0], ...options }, data, host);
  const observer = new ResizeObserver(() => sized().width !== plot.width && plot.setSize(sized()));
  const redraw = () => plot.redraw(true, true);
  observer.observe(host);
  addEventListener("theme", redraw);
  plot.hooks.destroy = [() => (observer.disconnect(), removeEventListener("theme", redraw))];
  return plot;
}

// A plot whose owner sets both scales and paints it. `onSelect` gets the dragged ranges.
function canvasIn(host, height, { axes, downward = false, draw, onSelect, onReset }) {
  const select = (plot) => {
    const { left, top, width, height } = plot.select;
    const range = (from, to, key) => [plot.posToVal(from, key), plot.posToVal(to, key)];
    plot.setSelect({ width: 0, height: 0 }, false);
    if (width > 3) onSelect(range(left, left + width, "x"), range(top, top + height, "y"));
  };
  const clipped = (plot) => {
    const { ctx, bbox } = plot;
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left, 0, bbox.width, bbox.top + bbox.height);
    ctx.clip();
    draw(plot);
    ctx.restore();
  };
  const fixed = { time: false, auto: false, range: (_, low, high) => [low ?? 0, high ?? 1] };
  const cursor = {
    x: false, y: false, points: { show: false },
    drag: { x: true, y: downward, dist: 4, setScale: false },
    bind: { dblclick: () => onReset },
  };
  const scales = { x: fixed, y: { ...fixed, dir: downward ? -1 : 1 } };
  const series = [{}, { paths: () => null, points: { show: false } }];
  const hooks = { setSelect: [select], draw: [clipped] };
  return plotIn(host, height, { axes, scales, series, cursor, hooks }, [[0, 1], [0, 0]]);
}

function setScales(plot, [left, right], [low, high]) {
  plot.batch(() => {
    plot.setScale("x", { min: left, max: right });
    plot.setScale("y", { min: low, max: high });
  });
}

function valuesAt(plot, event) {
  const box = plot.over.getBoundingClientRect();
  return [plot.posToVal(event.clientX - box.left, "x"), plot.posToVal(event.clientY - box.top, "y")];
}

// Outlines a cell, which is how the keyboard's place is shown.
function markerIn(plot) {
  const marker = element("div", "marker");
  marker.hidden = true;
  plot.over.append(marker);
  plot.root.parentElement.addEventListener("blur", () => (marker.hidden = true));
  return (xs, ys) => {
    const [left, right] = xs.map((x) => clamp(plot.valToPos(x, "x"), 0, plot.over.clientWidth));
    const [top, bottom] = ys.map((y) => plot.valToPos(y, "y")).sort((a, b) => a - b);
    marker.style.cssText = `left:${left}px;width:${right - left}px;top:${top}px;height:${bottom - top}px`;
    marker.hidden = false;
    return marker;
  };
}

// Ranges are of whole cells, from 0 to `length`.
function wholeRange([from, to], length) {
  const low = clamp(Math.floor(from), 0, length - 1);
  return [low, clamp(Math.ceil(to), low + 1, length)];
}

function zoomed([low, high], factor, length, around) {
  const width = clamp(Math.round((high - low) * factor), Math.min(4, high - low), length);
  const middle = around >= low && around < high ? around + 0.5 : (low + high) / 2;
  const from = clamp(Math.round(middle - width / 2), 0, length - width);
  return [from, from + width];
}

function holding([low, high], at) {
  const shift = at < low ? at - low : at >= high ? at + 1 - high : 0;
  return [low + shift, high + shift];
}

function zoomControls(section, zoom) {
  const factors = { in: 0.25, out: 4, all: Infinity };
  for (const each of section.querySelectorAll("[data-zoom]")) {
    each.addEventListener("click", () => zoom(factors[each.dataset.zoom]));
  }
  const by = (name) => () => zoom(factors[name]);
  return { "+": by("in"), "=": by("in"), "-": by("out"), Escape: by("all") };
}
