// Every step's phases. Where a bar is a group of steps, its slowest one is drawn behind it.

function stepsSection(section, tracks) {
  const find = (selector) => section.querySelector(selector);
  const host = find(".plot"), fit = find(".fit"), showDetail = detailIn(find(".detail"));
  let steps, levels, level, range, top, current = 0, opened = null;

  const numberOf = (index) => count(steps.numbers[index] ?? index);
  const sum = (values) => values.reduce((a, b) => a + b, 0);
  const whyLeftOut = (index) => steps.left_out.find(([from, to]) => index >= from && index < to)?.[2];

  const trainingOf = (index) => steps.trainings.findLastIndex(([first]) => first <= index);
  const inTraining = (first, last = first) => {
    const [from, to] = [first, last].map(trainingOf);
    return from < 0 ? "" : from === to ? ` in training ${count(from)}` : ` in trainings ${count(from)} to ${count(to)}`;
  };

  function group(at) {
    const row = (values) => values.subarray(at * steps.phases.length, (at + 1) * steps.phases.length);
    const first = at * level.size, stop = Math.min(steps.count, first + level.size);
    return { first, stop, mean: row(level.mean), slowest: row(level.slow), index: level.slowest[at] ?? at };
  }

  const groupAt = (index) => group(Math.floor(clamp(index, 0, steps.count - 1) / level.size));

  function groupsShown() {
    const first = Math.floor(range[0] / level.size), stop = Math.ceil(range[1] / level.size);
    return Array.from({ length: stop - first }, (_, at) => group(first + at));
  }

  function draw({ ctx, bbox, valToPos }) {
    if (!level) return;
    const x = (index) => Math.round(valToPos(index, "x", true));
    const y = (seconds) => Math.round(valToPos(Math.min(seconds, top), "y", true));
    const colours = steps.phases.map(colour), pixel = devicePixelRatio, ink = colour("text");
    const stack = (left, width, values) => {
      let below = 0;
      values.forEach((seconds, phase) => {
        ctx.fillStyle = colours[phase];
        ctx.fillRect(left, y(below + seconds), width, y(below) - y(below + seconds));
        below += seconds;
      });
    };
    const flag = (at, middle, pointsUp) => {
      ctx.fillStyle = ink;
      ctx.beginPath();
      ctx.moveTo(middle, at + (pointsUp ? -9 : -2) * pixel);
      for (const side of [-4, 4]) ctx.lineTo(middle + side * pixel, at + (pointsUp ? -2 : -9) * pixel);
      ctx.fill();
    };
    ctx.fillStyle = `${colour("accent")}26`;
    for (const [from, to] of steps.left_out) ctx.fillRect(x(from), bbox.top, x(to) - x(from), bbox.height);
    for (const { first, stop, mean, slowest } of groupsShown()) {
      const left = x(first), width = Math.max(1, x(stop) - left - (x(first + level.size) - left > 7 * pixel ? pixel : 0));
      ctx.globalAlpha = sum(slowest) > steps.usual_top_s ? 1 : 0.35;
      if (level.size > 1) stack(left, width, slowest);
      ctx.globalAlpha = 1;
      stack(left, width, mean);
      if (sum(slowest) > top) flag(bbox.top, left + width / 2, true);
      else if (opened >= first && opened < stop) flag(y(sum(slowest)), left + width / 2, false);
    }
    markTrainings(ctx, bbox, x);
  }

  // A line where each training begins, with its number where there is room. Crowded ones are ticks.
  function markTrainings(ctx, bbox, x) {
    const pixel = devicePixelRatio;
    Object.assign(ctx, { font: `600 ${11 * pixel}px sans-serif`, textAlign: "left", textBaseline: "top" });
    Object.assign(ctx, { fillStyle: colour("text"), strokeStyle: colour("page"), lineWidth: 3 * pixel, lineJoin: "round" });
    steps.trainings.forEach(([first], number) => {
      const left = Math.max(x(first), bbox.left), room = x(steps.trainings[number + 1]?.[0] ?? steps.count) - left;
      ctx.fillRect(x(first), bbox.top, pixel, room > 12 * pixel ? bbox.height : 6 * pixel);
      const label = [`Training ${count(number)}`, count(number)].find((text) => ctx.measureText(text).width + 8 * pixel < room);
      for (const paint of label ? ["strokeText", "fillText"] : []) ctx[paint](label, left + 5 * pixel, bbox.top + 2 * pixel);
    });
  }

  function show(shown) {
    range = shown;
    const room = Math.max(200, host.clientWidth - 80) / 2.5;
    level = levels.find((each) => (range[1] - range[0]) / each.size <= room) ?? levels.at(-1);
    // A few steps may be cut off, so that they don't flatten the rest.
    const [highest, , , fourth = 0] = groupsShown().map((each) => sum(each.slowest) || 1e-9).sort((a, b) => b - a);
    top = 1.04 * (fit.checked ? highest : Math.min(highest, Math.max(fourth, 2.5 * steps.usual_top_s)));
    setScales(plot, range, [0, top]);
    find(".grouping").textContent = [
      level.size > 1 ? `A bar is the mean of ${count(level.size)} steps, with the slowest behind it.` : "A bar is one step.",
      highest > top ? "▲ is cut off, and ▼ is open." : "▼ is open.",
      steps.left_out.length ? "Shaded: warm-up and windows." : "",
      steps.trainings.length ? "A line marks where a training begins." : "",
    ].join(" ");
  }

  function tipOf({ first, stop, mean, slowest, index }) {
    const phases = steps.phases.map((name, at) => [name, duration(mean[at]), name]).filter((_, at) => mean[at]).reverse();
    if (level.size === 1) return [titleOf(index, sum(mean)), phases];
    const title = `Steps ${numberOf(first)} to ${numberOf(stop - 1)}${inTraining(first, stop - 1)}: mean ${duration(sum(mean))}`;
    return [title, [...phases, [`Slowest: step ${numberOf(index)}`, duration(sum(slowest))]]];
  }

  function titleOf(index, seconds) {
    const why = { "warm-up": " (warm-up)", window: " (slowed by a window)" }[whyLeftOut(index)] ?? "";
    return `Step ${numberOf(index)}${inTraining(index)}${why}: ${duration(seconds)}`;
  }

  function totalsOnly(values) {
    let start = 0;
    const phases = steps.phases.map((name, at) => [name, (start += values[at]) - values[at], values[at]]);
    return { total_s: start, in_order: false, phases: phases.filter((each) => each[2]), lanes: [] };
  }

  function open(index, values) {
    const detail = steps.details.find((each) => each.index === index) ?? totalsOnly(values);
    const median = steps.trainings[trainingOf(index)]?.[1] ?? steps.median_s;
    const times = steps.count > 2 && median ? `, ${figure(detail.total_s / median)} × the median` : "";
    showDetail(titleOf(index, detail.total_s) + times, detail);
    opened = current = index;
    find(".slowest").querySelectorAll("button").forEach((each, at) => each.setAttribute("aria-pressed", steps.slowest[at] === index));
    show(holding(range, index));
  }

  function openTrack() {
    steps = tracks[find(".track")?.selectedIndex ?? 0].steps;
    levels = steps.levels.map((each) => ({ ...each, mean: floats(each.mean_s), slow: floats(each.slowest_s || each.mean_s) }));
    range = [0, steps.count];
    for (const each of [host, fit.parentElement, find(".joined"), find(".grouping").parentElement]) each.hidden = steps.count < 2;
    find(".slowest").replaceChildren("Slowest", ...steps.slowest.map((index) => button(numberOf(index), () => open(index))));
    open(steps.slowest[0]);
  }

  function moveTo(index) {
    show(holding(range, (current = clamp(index, 0, steps.count - 1))));
    const here = groupAt(current);
    showTipAt(mark([here.first, here.stop], [0, top]), ...tipOf(here));
  }

  const openGroup = ({ index, slowest }) => open(index, slowest);
  const zoom = (factor) => show(zoomed(range, factor, steps.count, current));
  const plot = canvasIn(host, 280, {
    axes: [countingAxis((index) => (steps ? numberOf(index) : ""), { size: 30, space: 80 }), axis((x) => duration(x, round), { size: 64 })],
    draw,
    onSelect: (xs) => show(wholeRange(xs, steps.count)),
    onReset: () => zoom(Infinity),
  });
  const mark = markerIn(plot), under = (event) => groupAt(valuesAt(plot, event)[0]);
  plot.over.addEventListener("mousemove", (event) => showTip(event.clientX, event.clientY, ...tipOf(under(event))));
  plot.over.addEventListener("click", (event) => openGroup(under(event)));
  onKeys(host, {
    ...zoomControls(section, zoom),
    ArrowLeft: () => moveTo(current - level.size),
    ArrowRight: () => moveTo(current + level.size),
    Home: () => moveTo(0),
    End: () => moveTo(steps.count),
    Enter: () => openGroup(groupAt(current)),
  });
  fit.addEventListener("change", () => show(range));
  find(".track")?.addEventListener("change", openTrack);
  openTrack();
  new ResizeObserver(() => show(range)).observe(host);
}
