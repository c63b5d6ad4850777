// One step: its timeline, and its stacks.

function detailIn(host) {
  const find = (selector) => host.querySelector(selector);
  const timeline = find(".timeline"), showBoxes = boxesIn(timeline), flame = flameIn(find(".flame"));

  function about(detail) {
    const order = detail.in_order ? "" : "Only this step's totals were kept, so its phases are in their usual order. ";
    if (detail.samples === undefined) return `${order}The page has stacks for the first and the slowest steps.`;
    if (!detail.flame) return order;
    return `${order}The stacks rest on ${count(detail.samples)} sample${detail.samples === 1 ? "" : "s"}.`;
  }

  return (title, detail) => {
    const lanes = [detail.phases, ...detail.lanes];
    const length = Math.max(...lanes.flat().map(([, start, seconds]) => start + seconds), 1e-9);
    const boxes = lanes.flatMap((lane, row) =>
      lane.map(([name, start, seconds]) => ({
        row, left: start / length, width: seconds / length, label: `${name}  ${duration(seconds)}`,
        classes: row ? "own" : `phase is-${name}`,
        tip: () => [name, [["Time", duration(seconds)], ...(row || detail.in_order ? [["From", duration(start)]] : [])]],
      })));
    showBoxes(boxes.map((box, id) => ({ ...box, id })));
    timeline.style.height = `${(lanes.length + 1) * ROW_PX}px`;
    timeline.append(element("div", "ruler", ...[0, 0.5, 1].map((at) => element("span", "", duration(at * length)))));
    find("h3").textContent = title;
    find(".flame").hidden = !detail.flame;
    if (detail.flame) flame.open(detail.flame);
    find(".about").textContent = about(detail);
  };
}
