// The theme, the list of sections, and each section's data.

function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  document.getElementById("theme").textContent = isDark ? "Light" : "Dark";
  dispatchEvent(new Event("theme"));
}

function draw(article, view) {
  const each = (selector, setUp) => article.querySelectorAll(`section${selector}`).forEach(setUp);
  const withSteps = view.tracks.filter((track) => track.steps);
  const withCharts = view.tracks.filter((track) => track.charts.length);
  each(".steps", (section) => withSteps.length && stepsSection(section, withSteps));
  each(".flames", (section) => flameSection(section, view.flames));
  each(".table", tableSection);
  each(".heat", (section) => heatSection(section, view.heat));
  each(".usage", (section) => withCharts.length && usageSection(section, withCharts));
}

// Buttons, since in a notebook's frame a link would lead to the notebook's own address.
function linkTo(target, label) {
  return button(label, () => {
    target.tabIndex = -1;
    if (target.tagName === "DETAILS") target.open = true;
    target.focus({ preventScroll: true });
    target.style.outline = "none";
    target.scrollIntoView();
  });
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
setTheme(prefersDark.matches);
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
document.getElementById("theme").addEventListener("click", () => setTheme(document.documentElement.dataset.theme !== "dark"));
addEventListener("wheel", hideTip, { passive: true });

const views = JSON.parse(document.getElementById("data").textContent);
const [main, ...stages] = document.querySelectorAll("article");
document.querySelector("nav").append(
  ...[...main.querySelectorAll("[data-nav]")].map((section) => linkTo(section, section.dataset.nav)),
  ...stages.map(({ parentElement: details }) => linkTo(details, details.firstElementChild.textContent.split(":")[0])),
);
draw(main, views[0]);
for (const article of stages) {
  article.parentElement.addEventListener("toggle", () => draw(article, views[article.dataset.view]), { once: true });
}
