const findings = data.findings.map(([node, ...numbers]) => {
  const [status, check, component, message, fix, cause, waiver, details] = numbers.map((n) => data.pool[n]);
  const text = [node, check, component, message].join(" ").toLowerCase();
  return { node, status, check, component, message, fix, cause, waiver, details, text };
});

function findingDetails({ node, fix, cause, waiver, details: [observed, expected, evidence] }) {
  const labelled = (label, value) => value !== null && html("p", {}, html("b", {}, `${label} `), value);
  const shown = (value) => (value === null || typeof value === "string" ? value : JSON.stringify(value));
  const lines = evidence?.map(([text, command, line]) => [command && quiet(`${command}:${line}  `), text, "\n"]);
  return [
    labelled("Observed", shown(observed)),
    labelled("Expected", shown(expected)),
    labelled("Follows from", cause),
    labelled("Waived:", waiver),
    labelled("Fix.", fix && prose(fix)),
    lines ? lines.length > 0 && html("pre", {}, lines) : html("p", {}, quiet("Its evidence is in results.json.")),
    nodes.has(node) && html("p", {}, nodeLink(node, `Show ${node}`)),
  ];
}

function findingRow(finding) {
  const { status, check, node, component, message, cause, waiver } = finding;
  const remark = waiver ? " (waived)" : cause && ` (follows from ${cause})`;
  const where = html("b", {}, [node, component].filter(Boolean).join(" "));
  const title = [badge(status), " ", html("span", { class: "check" }, check), " ", where, " ", message];
  return html("details", { class: "finding" }, html("summary", {}, title, quiet(remark)), findingDetails(finding));
}

function filterFindings() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const status = byId("status-filter").value;
  const check = byId("check-filter").value;
  const matching = findings.filter(
    (each) =>
      (!status || each.status === status) &&
      (!check || each.check === check) &&
      words.every((word) => each.text.includes(word)),
  );
  const list = html("div", {});
  byId("finding-list").replaceChildren(list, paged(list, matching, findingRow));
  const leftOut = data.findingsLeftOut ? `; results.json has ${data.findingsLeftOut} more` : "";
  byId("finding-count").textContent = `${matching.length} of ${findings.length}${leftOut}`;
}

function showFindings() {
  if (!findings.length) return;
  for (const field of ["status", "check"]) {
    const values = [...new Set(findings.map((each) => each[field]))].sort();
    byId(`${field}-filter`).append(...values.map((value) => html("option", { value }, value)));
  }
  byId("findings").querySelector(".filters").addEventListener("input", filterFindings);
  filterFindings();
  reveal("findings");
}
