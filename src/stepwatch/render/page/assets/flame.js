// Flame graphs, with the root at the top.

const NARROWEST = 0.0015;

function nodesOf(flame) {
  const open = [];
  return flame.name.map((index, id) => {
    const [name, place, kind] = flame.names[index], row = flame.depth[id], parent = open[row - 1];
    const start = parent ? parent.next : 0, seconds = flame.total_s[id];
    const phase = kind === "phase" ? name : parent?.phase;
    const label = place ? `${name} (${place})` : name;
    if (parent) parent.next += seconds;
    return (open[row] = { id, name, label, kind, phase, row, parent, start, seconds, next: start });
  });
}

function flameIn(host, onZoom = () => {}) {
  let nodes = [], top = null, query = "";
  const matches = (node) => query && node.label.toLowerCase().includes(query);
  const isUnder = (node, test) => Boolean(node) && (test(node) || isUnder(node.parent, test));

  function box(node, left, width) {
    const search = query ? (matches(node) ? "match" : "dim") : "";
    const rows = [["Time", duration(node.seconds)], ["Share", percent(node.seconds / nodes[0].seconds)]];
    const classes = `${node.kind} ${node.phase ? `is-${node.phase}` : ""} ${search}`;
    return { id: node.id, row: node.row, left, width, classes, label: node.label, tip: () => [node.label, rows] };
  }

  function draw() {
    const boxes = [];
    for (let node = top.parent; node; node = node.parent) boxes.unshift(box(node, 0, 1));
    for (let at = top.id; at === top.id || nodes[at]?.row > top.row; at++) {
      const node = nodes[at], width = node.seconds / top.seconds;
      if (width >= NARROWEST) boxes.push(box(node, (node.start - top.start) / top.seconds, width));
    }
    show(boxes);
  }

  function zoom(id) {
    top = nodes[id];
    draw();
    onZoom(top);
  }

  const show = boxesIn(host, zoom);
  return {
    zoom,
    open(flame) {
      nodes = nodesOf(flame);
      zoom(0);
      return nodes;
    },
    // Returns the share of the whole that matching frames hold.
    search(text) {
      query = text.trim().toLowerCase();
      draw();
      const outermost = nodes.filter((node) => matches(node) && !isUnder(node.parent, matches));
      return query ? outermost.reduce((sum, node) => sum + node.seconds, 0) / nodes[0].seconds : null;
    },
  };
}

function flameSection(section, choices) {
  const find = (selector) => section.querySelector(selector);
  const tabs = [...find(".choices").children], phase = find("select.phase"), libraries = find(".libraries input");
  const query = find("[type=search]");
  const flame = flameIn(find(".flame"), (node) => (phase.value = node.phase ?? ""));
  let phases = [], choice = 0;

  function search() {
    const share = flame.search(query.value);
    find(".matches").textContent = share === null ? "" : share ? `Matches hold ${percent(share)}.` : "No match.";
  }

  const zoomToPhase = (name) => flame.zoom(phases.find((node) => node.name === name)?.id ?? 0);

  function open() {
    const chosen = choices[choice], kept = phase.value;
    tabs.forEach((tab, at) => tab.setAttribute("aria-pressed", at === choice));
    phases = flame.open((libraries.checked && chosen.whole) || chosen.brief).filter((x) => x.kind === "phase");
    phase.replaceChildren(new Option("All phases", ""), ...phases.map((node) => new Option(node.name)));
    phase.hidden = !phases.length;
    libraries.parentElement.hidden = !chosen.whole;
    find(".about span").textContent = chosen.about;
    zoomToPhase(kept);
    search();
  }

  tabs.forEach((tab, at) => tab.addEventListener("click", () => open((choice = at))));
  libraries.addEventListener("change", open);
  phase.addEventListener("change", () => zoomToPhase(phase.value));
  query.addEventListener("input", search);
  find(".reset").addEventListener("click", () => flame.zoom(0));
  open();
}
