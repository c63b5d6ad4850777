// Ranks against steps. Where ranks share a row of pixels, the highest shows.

// Lightness alone orders these, so they need no colour vision.
const RAMPS = {
  light: [[240, 243, 247], [150, 175, 205], [70, 95, 150], [20, 25, 70]],
  dark: [[33, 38, 48], [62, 86, 135], [140, 168, 208], [245, 248, 255]],
};

function heatSection(section, heat) {
  const find = (selector) => section.querySelector(selector);
  const host = find(".plot"), picker = find("select"), lengths = [heat.steps.length, heat.ranks.length];
  const layers = heat.layers.map((each) => ({ ...each, values: floats(each.mean_s) }));
  const layer = () => layers[picker.selectedIndex];
  const ramp = () => RAMPS[document.documentElement.dataset.theme];
  let ranges = lengths.map((length) => [0, length]), current = null;

  function shade(share, stops) {
    const place = clamp(share, 0, 1) * (stops.length - 1), at = Math.min(Math.floor(place), stops.length - 2);
    return stops[at].map((value, channel) => value + (stops[at + 1][channel] - value) * (place - at));
  }

  function draw({ ctx, bbox }) {
    const [[left, right], [first, stop]] = ranges, { values, low_s, high_s } = layer(), stops = ramp();
    const rows = clamp(Math.floor(bbox.height / devicePixelRatio / 2), 1, stop - first);
    const image = new ImageData(right - left, rows), edge = (row) => first + Math.floor((row * (stop - first)) / rows);
    for (let row = 0; row < rows; row++) {
      for (let column = left; column < right; column++) {
        let highest = 0;
        for (let rank = edge(row); rank < edge(row + 1); rank++) highest = Math.max(highest, values[rank * lengths[0] + column]);
        image.data.set([...shade((highest - low_s) / (high_s - low_s || 1), stops), 255], 4 * (row * image.width + column - left));
      }
    }
    const cells = Object.assign(element("canvas"), { width: image.width, height: rows });
    cells.getContext("2d").putImageData(image, 0, 0);
    ctx.imageSmoothingEnabled = false;
    ctx.drawImage(cells, bbox.left, bbox.top, bbox.width, bbox.height);
    const [low, gradient, high] = find(".scale").children;
    [low.textContent, high.textContent] = [`≤ ${duration(low_s)}`, `≥ ${duration(high_s)}`];
    gradient.style.background = `linear-gradient(to right, ${stops.map((each) => `rgb(${each})`)})`;
  }

  function tipOf([column, row]) {
    const [first, last] = heat.steps[column].map(count), host = heat.hosts[row];
    const rows = layers.map((each) => [each.title, duration(each.values[row * lengths[0] + column])]);
    const steps = first === last ? ["Step", first] : ["Mean of steps", `${first} to ${last}`];
    return [`Rank ${heat.ranks[row]}${host ? ` on ${host}` : ""}`, [steps, ...rows]];
  }

  // Of the ranks under one row of pixels, the one that gave it its colour.
  function under(event) {
    const [column, row] = valuesAt(plot, event).map((at, side) => clamp(Math.floor(at), 0, lengths[side] - 1));
    const reach = Math.floor((2 * (ranges[1][1] - ranges[1][0])) / plot.over.clientHeight);
    const near = Array.from({ length: 2 * reach + 1 }, (_, at) => clamp(row - reach + at, 0, lengths[1] - 1));
    const value = (rank) => layer().values[rank * lengths[0] + column];
    return [column, near.reduce((best, rank) => (value(rank) > value(best) ? rank : best))];
  }

  function move(...steps) {
    current = steps.map((step, side) => (current ? clamp(current[side] + step, 0, lengths[side] - 1) : ranges[side][0]));
    show(ranges.map((range, side) => holding(range, current[side])));
    showTipAt(mark(...current.map((at) => [at, at + 1])), ...tipOf(current));
  }

  const show = (shown) => setScales(plot, ...(ranges = shown));
  const zoom = (factor) => show(ranges.map((range, side) => zoomed(range, factor, lengths[side], current?.[side])));
  const plot = canvasIn(host, clamp(32 * lengths[1], 64, 420) + 42, {
    axes: [
      countingAxis((column) => (heat.steps[column] ? `step ${count(heat.steps[column][0])}` : ""), { size: 30, space: 110 }),
      countingAxis((row) => `rank ${heat.ranks[row] ?? ""}`, { size: 72, space: 22 }),
    ],
    downward: true,
    draw,
    onSelect: (...dragged) => show(dragged.map((range, side) => wholeRange(range, lengths[side]))),
    onReset: () => zoom(Infinity),
  });
  const mark = markerIn(plot);
  plot.over.addEventListener("mousemove", (event) => showTip(event.clientX, event.clientY, ...tipOf(under(event))));
  plot.over.addEventListener("click", (event) => (current = under(event)));
  onKeys(host, {
    ...zoomControls(section, zoom),
    ArrowLeft: () => move(-1, 0),
    ArrowRight: () => move(1, 0),
    ArrowUp: () => move(0, -1),
    ArrowDown: () => move(0, 1),
  });
  picker.addEventListener("change", () => plot.redraw(false));
  show(ranges);
}
