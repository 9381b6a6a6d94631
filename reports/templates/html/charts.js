const MAX_SWITCHES_DRAWN = 200;

function fabricDrawing({ switches, bundles }, statusOf) {
  const levels = [...new Set(switches.map((each) => each.level))].sort((a, b) => b - a);
  const rows = levels.map((level) => switches.filter((each) => each.level === level));
  const width = Math.max(600, ...rows.map((row) => row.length * 26));
  const place = new Map();
  rows.forEach((row, y) => row.forEach((each, x) => place.set(each, [((x + 0.5) * width) / row.length, 15 + y * 110])));
  const cable = ([one, other]) => {
    const [[x1, y1], [x2, y2]] = [place.get(switches[one]), place.get(switches[other])];
    return svg("line", { class: "cable", x1, y1, x2, y2 });
  };
  const box = (each) => {
    const [[x, y], status] = [place.get(each), statusOf(each)];
    return svg(
      "g",
      { class: `switch ${status}` },
      svg("title", {}, `${each.name}: ${each.host_ports} host ports, ${each.uplinks} uplinks`),
      svg("rect", { x: x - 11, y: y - 10, width: 22, height: 20, rx: 3 }),
      svg("text", { x, y: y + 4 }, status === "skip" ? (each.rail ?? "") : SIGNS[status]),
    );
  };
  const height = rows.length * 110 - 80;
  const frame = { viewBox: `0 0 ${width} ${height}`, width, height, role: "img", "aria-label": "Switches and cables" };
  return [svg("svg", frame, bundles.map(cable), switches.map(box)), html("p", {}, quiet("A leaf's number is its rail."))];
}

function showFabric() {
  const onFabric = findings.filter((each) => each.check.startsWith("fabric.") && !each.waiver);
  const statusOf = ({ name, guid }) =>
    onFabric.find((each) => each.node === name || each.component?.includes(guid))?.status ?? "skip";
  for (const [name, subnet] of Object.entries(data.fabric)) {
    const { kind, oversubscription, rails, counts, switches } = subnet;
    const facts = [kind, oversubscription && `${oversubscription}:1`, rails && `${rails} rails`];
    facts.push(`${counts.switches} switches`, `${counts.host_ports} host ports`, `${counts.cables} cables`);
    const body = html("tbody", {});
    const columns = ["name", "guid", "level", "rail", "host_ports", "uplinks", "oversubscription"];
    const draw = (each) => html("tr", {}, columns.map((column) => html("td", {}, each[column])));
    const list = [table(columns.map((column) => column.replace("_", " ")), body), paged(body, switches, draw)];
    reveal(
      "fabric",
      html("h3", {}, name, " ", quiet(facts.filter(Boolean).join(" · "))),
      switches.length > 0 && switches.length <= MAX_SWITCHES_DRAWN && fabricDrawing(subnet, statusOf),
      html("details", {}, html("summary", {}, "Switches"), html("div", { class: "scroll" }, list)),
    );
  }
  const cables = data.cables.map((cable) => ["cable", ...cable]);
  if (cables.length) reveal("fabric", html("details", {}, html("summary", {}, "Cables at risk"), linkTable(cables)));
}

function showMatrices() {
  for (const [number, { title, unit, names, leftOut, pairs }] of data.matrices.entries()) {
    const key = (a, b) => JSON.stringify([a, b]);
    const cells = new Map(pairs.map((pair) => [key(pair.a, pair.b), pair]));
    const cell = (a, b) => {
      const pair = cells.get(key(a, b)) ?? cells.get(key(b, a));
      if (!pair) return html("td", {});
      const words = [pair.status !== "pass" && SIGNS[pair.status], pair.value !== null && brief(pair.value)];
      return html("td", { class: `cell ${pair.status}`, title: `${a} – ${b}` }, words);
    };
    const rows = names.map((a) => html("tr", {}, html("th", { scope: "row" }, a), names.map((b) => cell(a, b))));
    const cut = leftOut > 0 && quiet(`the worst ${names.length} of ${names.length + leftOut} nodes`);
    const heading = html("summary", {}, html("b", {}, `${title} (${unit}) `), cut);
    const matrix = html("div", { class: "scroll" }, table(["", ...names], html("tbody", {}, rows), { class: "matrix" }));
    reveal("pairs", html("details", number ? {} : { open: "" }, heading, matrix));
  }
}

// Each point is [x, y], or [x, y, low, high] with an interval. A null y leaves a gap.
function lineChart(caption, points, xLabel, top) {
  const [width, height, left, bottom] = [340, 150, 44, 126];
  const seen = points.filter(([, y]) => y !== null);
  const [first, last] = [points[0][0], points.at(-1)[0]];
  const highest = Math.max(top, ...seen.map((point) => point[3] ?? point[1]));
  const x = (value) => left + ((value - first) / (last - first || 1)) * (width - left - 10);
  const y = (value) => bottom - (Math.max(0, value) / highest) * (bottom - 10);
  const path = points.map(([at, value], n) => (value === null ? "" : `${points[n - 1]?.[1] == null ? "M" : "L"}${x(at)} ${y(value)}`));
  const edge = (index) => seen.filter((point) => point.length > 2).map((point) => `${x(point[0])},${y(point[index])}`);
  const label = (atX, atY, anchor, text) => svg("text", { x: atX, y: atY, "text-anchor": anchor }, text);
  const described = seen.slice(-12).map(([at, value]) => `${xLabel(at)}: ${brief(value)}`).join(", ");
  const chart = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, width, height, role: "img", "aria-label": `${caption}. ${described}` },
    [0, highest / 2, highest].map((value) => [
      svg("line", { class: "axis", x1: left, x2: width - 10, y1: y(value), y2: y(value) }),
      label(left - 5, y(value) + 4, "end", brief(value)),
    ]),
    label(left, height - 6, "start", xLabel(first)),
    label(width - 10, height - 6, "end", xLabel(last)),
    svg("polygon", { class: "band", points: [...edge(2), ...edge(3).reverse()].join(" ") }),
    svg("path", { class: "series", d: path.join("") }),
    seen.map(([at, value]) =>
      svg("circle", { class: "dot", cx: x(at), cy: y(value), r: 2.5 }, svg("title", {}, `${xLabel(at)}: ${brief(value)}`)),
    ),
  );
  return html("figure", {}, html("figcaption", {}, caption), chart);
}

function showCurves() {
  const draw = ({ node, label, points }) => {
    const values = points.map((each) => [each.load_gbyte_s, each.retained_pct, each.low_pct, each.high_pct]);
    return lineChart(`${node}, ${label}`, values.sort((a, b) => a[0] - b[0]), (load) => `${brief(load)} GB/s`, 100);
  };
  const charts = data.curves.filter((curve) => curve.points.length).map(draw);
  if (!charts.length) return;
  const leftOut = data.curvesLeftOut ? ` ${data.curvesLeftOut} better curves are left out.` : "";
  const legend = `Percent of idle bandwidth kept as the load rises, with its interval, worst first.${leftOut}`;
  reveal("coupling", html("p", {}, quiet(legend)), html("div", { class: "figures" }, charts));
}

function showTrends() {
  const day = (time) => new Date(time).toISOString().slice(0, 10);
  const draw = ({ title, unit, points }) =>
    lineChart(unit ? `${title} (${unit})` : title, points.map(([at, value]) => [Date.parse(at), value]), day, 1);
  const charts = data.trends.filter((trend) => trend.points.length > 1).map(draw);
  if (charts.length) reveal("trends", html("div", { class: "figures" }, charts));
}
