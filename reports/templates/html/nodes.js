const HOT_SCORE = 25;
const nodes = new Map(data.nodes.map((row) => [row[0], row]));

function nodeLink(name, label) {
  const click = () => {
    showNode(name);
    byId("node-view").focus();
  };
  return html("button", { class: "link", click }, label);
}

function heatCell(status, score, title) {
  const kind = `cell ${status}${score >= HOT_SCORE ? " hot" : ""}`;
  return html("td", { class: kind, title: `${title}: ${status}` }, `${SIGNS[status]} ${score ?? ""}`);
}

function showHeatMap() {
  if (!data.heat.length) return;
  const rails = Array.from({ length: data.heat.reduce((most, row) => Math.max(most, row.cells.length), 0) });
  const draw = ({ label, nodes: names, status, score, basis, cells }) =>
    html(
      "tr",
      {},
      html("th", { scope: "row" }, nodeLink(names[0], label), names.length > 1 && quiet(` ${names.length} nodes`)),
      heatCell(status, score, "node"),
      html("td", {}, quiet(basis ?? "unscored")),
      rails.map((_, rail) => (cells[rail] ? heatCell(cells[rail][1], cells[rail][2], cells[rail][0]) : html("td", {}))),
    );
  const body = html("tbody", {});
  const headings = ["Nodes", "Overall", "Basis", ...rails.map((_, rail) => `Rail ${rail}`)];
  byId("heat").append(table(headings, body), paged(body, data.heat, draw));
  reveal("rails");
}

function riskWords([score, predicted, measured]) {
  if (score === null) return "not scored";
  const parts = [predicted !== null && `${predicted} predicted`, measured !== null && `${measured} measured`];
  return parts.filter(Boolean).join(", ");
}

function branchItem({ label, link, names, children = [] }, problems, links) {
  const problem = problems.find((each) => names.includes(each.component));
  const risk = links.find(([kind, lower]) => kind === "pcie" && names.includes(lower))?.slice(3);
  return html(
    "li",
    { title: names[0] },
    html("b", {}, label),
    ` ${link} `,
    risk?.[0] > 0 && html("span", { class: "chip skip", title: risk[4].join("; ") }, `risk ${risk[0]}`),
    problem && [" ", html("span", { class: `chip ${problem.status}` }, `${SIGNS[problem.status]} ${problem.check}`)],
    children.length > 0 && html("ul", {}, children.map((child) => branchItem(child, problems, links))),
  );
}

function linkTable(rows) {
  const draw = ([kind, one, other, ...risk]) =>
    html("tr", {}, [kind, `${one} – ${other}`, riskWords(risk), risk[4].join("; ")].map((x) => html("td", {}, x)));
  return html("div", { class: "scroll" }, table(["Kind", "Link", "Risk", "Why"], html("tbody", {}, rows.map(draw))));
}

function showNode(name) {
  if (!nodes.has(name)) return;
  const [, status, ...numbers] = nodes.get(name);
  const [hardware, checks, roots, risk, linkNumbers] = numbers.map((number) => data.pool[number]);
  const links = linkNumbers.map((number) => data.pool[number]);
  const own = findings.filter((each) => each.node === name);
  const problems = own.filter((each) => !each.cause && !each.waiver);
  const symptoms = own.filter((each) => each.cause).slice(0, PAGE);
  const tree = ({ address, numa, branch }) =>
    html(
      "div",
      {},
      quiet(`${numa === null ? "" : `NUMA ${numa} · `}root port ${address}`),
      html("ul", {}, branchItem(branch, problems, links)),
    );
  const chip = ([check, its]) => html("span", { class: `chip ${its}`, title: its }, `${SIGNS[its]} ${check}`);
  const risky = links.filter((link) => link[3] > 0).sort((one, other) => other[3] - one[3]);
  byId("node-name").value = name;
  byId("node-view").replaceChildren();
  fill(byId("node-view"), {}, [
    html("h3", {}, badge(status), ` ${name} `, quiet(hardware.filter(Boolean).join(" · "))),
    own.filter((each) => !each.cause).slice(0, PAGE).map(findingRow),
    symptoms.length > 0 && html("details", {}, html("summary", {}, "What follows from that"), symptoms.map(findingRow)),
    risk && html("p", {}, html("b", {}, "Coupling risk: "), riskWords(risk)),
    risk?.[4].length > 0 && html("ul", {}, risk[4].map((factor) => html("li", {}, factor))),
    html("div", { class: "trees" }, roots.map(tree)),
    risky.length > 0 && html("details", {}, html("summary", {}, "Links at risk"), linkTable(risky)),
    html("details", {}, html("summary", {}, "Every check"), html("p", { class: "chips" }, checks.map(chip))),
  ]);
}

function showNodes() {
  if (!nodes.size) return;
  byId("node-names").append(...data.nodes.map(([value]) => html("option", { value })));
  byId("node-name").addEventListener("input", (event) => showNode(event.target.value));
  showNode((data.heat.find((row) => row.cells.length) ?? data.heat[0]).nodes[0]);
  reveal("node");
}
