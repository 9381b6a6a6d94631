[showHeatMap, showNodes, showFindings, showFabric, showMatrices, showCurves, showTrends].forEach((show) => show());

for (const section of document.querySelectorAll("section:not([hidden])")) {
  document.querySelector("nav").append(html("a", { href: `#${section.id}` }, section.firstElementChild.textContent));
}

// Paper has no clicks, so it gets every fix and its evidence.
let openedForPrint = [];
addEventListener("beforeprint", () => {
  openedForPrint = [...document.querySelectorAll(":is(#actions, #pairs, #coverage) details:not([open])")];
  openedForPrint.forEach((each) => (each.open = true));
});
addEventListener("afterprint", () => openedForPrint.forEach((each) => (each.open = false)));
