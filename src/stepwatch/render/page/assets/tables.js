// Sorting, filtering and folding. A plain table is a tree whose rows are all at the top.

function tableSection(section) {
  const body = section.querySelector("tbody"), query = section.querySelector("[type=search]");
  const headings = [...section.querySelectorAll("th")], root = { inner: [] }, open = [];
  for (const row of body.rows) {
    const depth = Number(row.dataset.depth ?? 0);
    const words = [...row.querySelectorAll(".text")].map((cell) => `${cell.textContent} ${cell.title}`);
    open[depth] = { row, text: words.join(" ").toLowerCase(), inner: [], isFolded: false };
    (open[depth - 1] ?? root).inner.push(open[depth]);
  }
  const all = (node) => node.inner.flatMap((each) => [each, ...all(each)]);

  function filter() {
    const text = query.value.trim().toLowerCase();
    const holdsMatch = (node) => node.text.includes(text) || node.inner.some(holdsMatch);
    const show = (node, isHidden) => node.inner.forEach((each) => {
      each.row.hidden = text ? !holdsMatch(each) : isHidden;
      show(each, isHidden || each.isFolded);
    });
    show(root, false);
    const found = all(root).filter((node) => node.text.includes(text)).length;
    section.querySelector(".matches").textContent = text ? `${count(found)} of ${count(body.rows.length)} match.` : "";
  }

  function sort(heading) {
    const isText = heading.classList.contains("text"), was = heading.getAttribute("aria-sort");
    const sign = was ? (was === "ascending" ? -1 : 1) : isText ? 1 : -1;
    const cell = (node) => node.row.cells[heading.cellIndex], collator = new Intl.Collator("en", { numeric: true });
    const lacks = (node) => !("v" in cell(node).dataset);
    const compare = isText
      ? (a, b) => sign * collator.compare(cell(a).textContent, cell(b).textContent)
      : (a, b) => lacks(a) - lacks(b) || sign * (cell(a).dataset.v - cell(b).dataset.v) || 0;
    for (const node of [root, ...all(root)]) node.inner.sort(compare);
    body.append(...all(root).map((node) => node.row));
    headings.forEach((each) => each.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  }

  for (const heading of headings) heading.replaceChildren(button(heading.textContent, () => sort(heading)));
  for (const node of all(root).filter((each) => each.inner.length)) {
    const toggle = button("", () => {
      toggle.ariaExpanded = node.isFolded;
      node.isFolded = !node.isFolded;
      filter();
    });
    Object.assign(toggle, { ariaExpanded: true, ariaLabel: `Modules in ${node.row.cells[0].textContent}` });
    node.row.cells[0].prepend(toggle);
  }
  query.addEventListener("input", filter);
}
