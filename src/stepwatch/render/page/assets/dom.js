// Elements, figures as people read them, and the tooltip. Names only ever become text nodes.
"use strict";

const ROW_PX = 22;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function button(label, onClick) {
  const made = element("button", "", label);
  made.type = "button";
  made.addEventListener("click", onClick);
  return made;
}

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const count = (value) => value.toLocaleString("en-US");
const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);
const figure = (value) => (value >= 99.95 ? count(Math.round(value)) : value.toFixed(value >= 9.995 ? 1 : 2));
const round = (value) => String(Number(value.toPrecision(6)));

function duration(seconds, write = figure) {
  if (!seconds) return "0";
  const units = [["us", 1e-6, 999.5], ["ms", 1e-3, 999.5], ["s", 1, 599.5], ["min", 60, 180]];
  const [unit, scale] = units.find(([, scale, limit]) => seconds / scale < limit) ?? ["h", 3600];
  return `${write(seconds / scale)} ${unit}`;
}

function size(bytes, write = figure) {
  if (!bytes) return "0";
  const units = [["TB", 1e12], ["GB", 1e9], ["MB", 1e6], ["kB", 1e3]];
  const [unit, scale] = units.find(([, scale]) => bytes >= scale * 0.9995) ?? ["B", 1];
  return `${write(bytes / scale)} ${unit}`;
}

function floats(encoded) {
  const text = atob(encoded), bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Float32Array(bytes.buffer);
}

// Each row is a label, a value, and perhaps a phase.
function showTip(x, y, title, rows) {
  const tip = document.getElementById("tip");
  const lines = rows.map(([label, value, phase]) => {
    const swatch = phase ? [element("i", `swatch is-${phase}`)] : [];
    return element("div", "", element("span", "", ...swatch, label), element("span", "", value));
  });
  tip.replaceChildren(element("b", "", title), ...lines);
  tip.hidden = false;
  tip.style.left = "0";
  const { width, height } = tip.getBoundingClientRect(), room = document.documentElement.clientWidth;
  tip.style.left = `${Math.max(4, x + 14 + width < room ? x + 14 : x - 14 - width)}px`;
  tip.style.top = `${Math.max(4, y + 14 + height < innerHeight ? y + 14 : y - 14 - height)}px`;
}

function showTipAt(target, title, rows) {
  const box = target.getBoundingClientRect();
  showTip(box.left + Math.min(box.width, 40), box.top + Math.min(box.height, 24) - 8, title, rows);
}

function hideTip() {
  document.getElementById("tip").hidden = true;
}

function onKeys(target, actions) {
  target.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(actions, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key]();
  });
  target.addEventListener("blur", hideTip);
  target.addEventListener("mouseleave", hideTip);
}

// Rows of boxes, as in a flame graph or a timeline. Each has a left edge and a width from 0 to 1,
// a row, classes, a label and a tooltip. The keyboard moves between neighbours.
function boxesIn(host, onChoose = () => {}) {
  let boxes = [], current = null;
  const move = (to) => {
    current?.element.classList.remove("current");
    if (!(current = to ?? current)) return;
    current.element.classList.add("current");
    current.element.scrollIntoView({ block: "nearest" });
    showTipAt(current.element, ...current.tip());
  };
  const inRow = (step) => boxes.filter((box) => box.row === current.row + step);
  const beside = (step) => inRow(0)[inRow(0).indexOf(current) + step];
  const touches = (box) => box.left + box.width > current.left + 1e-9 && box.left < current.left + current.width;
  const go = (find) => () => move(current ? find() : boxes[0]);
  onKeys(host, {
    ArrowLeft: go(() => beside(-1)),
    ArrowRight: go(() => beside(1)),
    ArrowUp: go(() => inRow(-1).find(touches)),
    ArrowDown: go(() => inRow(1).find(touches)),
    Enter: () => current && onChoose(current.id),
    Escape: () => (hideTip(), onChoose(0)),
  });

  return (shown) => {
    const room = host.clientWidth || innerWidth;
    boxes = shown;
    for (const box of boxes) {
      const made = (box.element = element("div", `box ${box.classes}`, box.width * room > 32 ? box.label : ""));
      made.style.cssText = `top:${box.row * ROW_PX}px;left:${100 * box.left}%;width:calc(${100 * box.width}% - 1px)`;
      made.addEventListener("mousemove", (event) => showTip(event.clientX, event.clientY, ...box.tip()));
      made.addEventListener("mouseleave", hideTip);
      made.addEventListener("click", () => onChoose(box.id));
    }
    host.replaceChildren(...boxes.map((box) => box.element));
    host.style.height = `${(1 + boxes.reduce((most, box) => Math.max(most, box.row), 0)) * ROW_PX}px`;
    current = boxes.find((box) => box.id === current?.id) ?? null;
    current?.element.classList.add("current");
    hideTip();
  };
}
