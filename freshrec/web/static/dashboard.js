// Polls /dashboard/overview and /dashboard/user, and renders the responses.
// Titles and ids are untrusted: insert them only as text nodes, never as HTML.

const POLL_INTERVAL_MS = 1000;
const REQUEST_TIMEOUT_MS = 5000;
const TOKEN_STORAGE_KEY = "token";

const MAX_PANEL_ROWS = 8;
const MAX_PROFILE_ROWS = 10;
const MAX_REJECTION_ROWS = 5;
const MAX_LINES_PER_CELL = 3;
const MAX_CELL_SHADING = 0.2;
const MAX_NARROW_GRID_BOUNDARIES = 4;

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const MIN_CHART_SECONDS = 20;
const MAX_CHART_SECONDS = 60;
const CHART_HEIGHT = 100; // in viewBox units
const CHART_HEADROOM = 1.15; // top of the y axis, as a multiple of the largest value

const TIME_UNITS = [
  { seconds: 86400, label: "d" },
  { seconds: 3600, label: "h" },
  { seconds: 60, label: "min" },
  { seconds: 1, label: "s" },
];

// The user whose profile is shown. It defaults to the user of the newest published list.
let selectedUserId = null;

// Formatting

const formatCount = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;

function formatRate(perSecond) {
  return formatCount(Math.round(perSecond));
}

function formatPercent(fraction) {
  return `${(100 * fraction).toFixed(1)}%`;
}

function formatDuration(seconds) {
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`;
}

/** Formats the time from `timestamp` to `now` in its largest whole unit, such as "3 h ago". */
function formatAge(timestamp, now) {
  const ageSeconds = Math.max((now - new Date(timestamp)) / 1000, 0);
  const unit = TIME_UNITS.find(({ seconds }) => ageSeconds >= seconds) ?? TIME_UNITS.at(-1);
  return `${Math.floor(ageSeconds / unit.seconds)} ${unit.label} ago`;
}

/** Returns a label for each time group, oldest first. `boundaries` are ages in days, newest first. */
function formatGroupLabels(boundaries) {
  if (!boundaries.length) return ["any time"];
  const middleLabels = boundaries.slice(1).map((days, index) => `${boundaries[index]}–${days} d ago`);
  return [`under ${boundaries[0]} d ago`, ...middleLabels, `over ${boundaries.at(-1)} d ago`].reverse();
}

// Elements

function getElement(id) {
  return document.getElementById(id);
}

function createElement(tagName, className, ...children) {
  const element = document.createElement(tagName);
  element.className = className;
  element.append(...children);
  return element;
}

function createSvgElement(tagName, attributes) {
  const element = document.createElementNS(SVG_NAMESPACE, tagName);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** Sets the CSS variable that controls a bar's length or a cell's shading. `fraction` is from 0 to 1. */
function setFill(element, fraction) {
  element.style.setProperty("--fill", `${100 * fraction}%`);
}

/** Wraps `text` in <bdi>, so that a right-to-left title does not reorder its surroundings. */
function createText(text, className = "") {
  return createElement("bdi", className, text);
}

function createLabel(...children) {
  return createElement("span", "label", ...children);
}

function createItemLabel(item, ...extraChildren) {
  return createLabel(createText(item.title ?? item.item_id), ...extraChildren);
}

function createNote(content) {
  return createElement("small", "", content);
}

function createNumber(text) {
  return createElement("small", "number", text);
}

function createReasonTag(reason) {
  return createElement("span", `tag ${reason}`, reason.replaceAll("_", " "));
}

function createBar(fraction) {
  const bar = createElement("span", "bar");
  setFill(bar, fraction);
  return bar;
}

function createUserButton(userId) {
  const button = createElement("button", "user", createText(userId));
  button.title = userId;
  button.addEventListener("click", () => {
    selectUser(userId);
    getElement("lookup").scrollIntoView({ block: "nearest" });
  });
  return button;
}

/** Replaces the rows of the list `listId`. `createCells(entry, index)` returns one row's children. */
function renderRows(listId, entries, { createCells, emptyText, maxRows = MAX_PANEL_ROWS }) {
  const list = getElement(listId);
  // Keep the rows still while one of their buttons is about to be clicked, unless the selection changed.
  const hasActiveButton = list.querySelector("button:hover, button:focus-visible");
  if (hasActiveButton && list.dataset.user === String(selectedUserId)) return;
  list.dataset.user = selectedUserId;
  const rows = entries
    .slice(0, maxRows)
    .map((entry, index) => createElement("li", "", ...createCells(entry, index)));
  if (!rows.length) rows.push(createElement("li", "muted", emptyText));
  list.replaceChildren(...rows);
}

// Charts

/** Returns the [x, y] points of the metric `key` as segments, split where a value is null. */
function computeSegments(series, key, spanSeconds, axisMax) {
  const segments = [[]];
  series.forEach((point, index) => {
    if (point[key] === null) {
      segments.push([]);
      return;
    }
    const ageSeconds = series.length - 1 - index;
    const y = CHART_HEIGHT - (CHART_HEIGHT * point[key]) / (axisMax || 1);
    segments.at(-1).push([spanSeconds - ageSeconds, y]);
  });
  return segments.filter((segment) => segment.length);
}

/** Draws `series`, which has one point a second, with a line for each { key, label, color } in `lines`. */
function renderChart(chartId, series, formatValue, lines) {
  const values = lines.flatMap(({ key }) => series.map((point) => point[key] ?? 0));
  const axisMax = CHART_HEADROOM * Math.max(0, ...values);
  const spanSeconds = Math.min(Math.max(series.length - 1, MIN_CHART_SECONDS), MAX_CHART_SECONDS);
  const plot = createSvgElement("svg", {
    viewBox: `0 0 ${spanSeconds} ${CHART_HEIGHT}`,
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  });
  const legend = createElement("div", "legend");
  for (const { key, label, color } of lines) {
    for (const segment of computeSegments(series, key, spanSeconds, axisMax)) {
      // The first point is repeated, so that a segment of one point is drawn as a dot.
      const linePath = `M${segment[0]}L${segment.join("L")}`;
      const areaPath = `${linePath}V${CHART_HEIGHT}H${segment[0][0]}Z`;
      plot.append(createSvgElement("path", { class: `area ${color}`, d: areaPath }));
      plot.append(createSvgElement("path", { class: color, d: linePath }));
    }
    const latestValue = series.at(-1)?.[key] ?? null;
    const latestText = latestValue === null ? "–" : formatValue(latestValue);
    legend.append(createElement("p", color, createElement("b", "", latestText), " ", createNote(label)));
  }
  const scaleText = axisMax ? `scale: 0 to ${formatValue(axisMax)}` : "";
  const axis = createElement("p", "axis", createNote(`last ${spanSeconds} s`), createNote(scaleText));
  const chart = getElement(chartId);
  const heading = chart.firstElementChild;
  chart.replaceChildren(heading, legend, plot, axis);
}

function renderCharts(series) {
  renderChart("throughput", series, formatRate, [
    { key: "events", label: "events in", color: "blue" },
    { key: "lists", label: "lists out", color: "green" },
  ]);
  renderChart("latency", series, formatDuration, [
    { key: "median", label: "median", color: "green" },
    { key: "p99", label: "p99", color: "amber" },
  ]);
  renderChart("hit-rate", series, formatPercent, [{ key: "hit_rate", label: "over 30 s", color: "green" }]);
}

// Overview

function renderStatus(label, color) {
  const status = getElement("state");
  status.className = color;
  // Screen readers announce every write to a live region.
  if (status.textContent !== label) status.textContent = label;
}

function renderSummary(shop, lag) {
  const summary = getElement("summary");
  summary.replaceChildren();
  if (!shop) return;
  const valuesByLabel = {
    Users: formatCount(shop.users),
    "Items on offer": formatCount(shop.items),
    Lag: formatCount(lag),
    Ranker: shop.ranker,
    "Clock, UTC": shop.clock.slice(0, "YYYY-MM-DDTHH:MM:SS".length).replace("T", " "),
  };
  for (const [label, value] of Object.entries(valuesByLabel)) {
    summary.append(createElement("div", "", createElement("dt", "", label), createElement("dd", "", value)));
  }
}

function renderPanels({ lists, notifications, rejections, shop }) {
  const titles = new Map(shop?.titles);
  const streamTime = new Date(shop?.clock ?? Date.now());
  renderRows("lists", lists, {
    createCells: ({ user_id, items, added }) => {
      const itemTexts = items.map(({ item_id }) =>
        createText(titles.get(item_id) ?? item_id, added.includes(item_id) ? "added" : ""),
      );
      return [createUserButton(user_id), createLabel(...itemTexts), createNote(`${added.length} new`)];
    },
    emptyText: "None yet.",
  });
  renderRows("notifications", notifications, {
    createCells: (notification) => [
      createUserButton(notification.user_id),
      createItemLabel(notification),
      createReasonTag(notification.reason),
    ],
    emptyText: "Nothing has been worth a push yet.",
  });
  renderRows("trending", shop?.trending ?? [], {
    createCells: (item) => [
      createItemLabel(item),
      createBar(item.sales / shop.trending[0].sales),
      createNumber(formatCount(item.sales)),
    ],
    emptyText: "No sales yet.",
  });
  renderRows("new", shop?.new ?? [], {
    createCells: (item) => [createItemLabel(item), createNote(formatAge(item.launched_at, streamTime))],
    emptyText: "No launches yet.",
  });
  renderRows("rejections", rejections, {
    createCells: (rejection) => [
      createLabel(createText(rejection.reason), createNote(rejection.location)),
      createNote(formatAge(rejection.time, Date.now())),
    ],
    emptyText: "None.",
    maxRows: MAX_REJECTION_ROWS,
  });
}

function renderOverview(overview) {
  if (!overview.shop) renderStatus("Catching up", "amber");
  else if (overview.connected) renderStatus("Live", "green");
  else renderStatus("Answering from memory", "amber");
  renderSummary(overview.shop, overview.lag);
  renderCharts(overview.series);
  renderPanels(overview);
}

// User profile

function createGridCell({ rating, count, items }, maxRating) {
  // If the titles do not all fit, the last line holds the number of those left out.
  const maxTitles = count > MAX_LINES_PER_CELL ? MAX_LINES_PER_CELL - 1 : MAX_LINES_PER_CELL;
  const labels = items.slice(-maxTitles).map((title) => createLabel(createText(title)));
  const cell = createElement("td", "", createElement("b", "", `×${rating}`), ...labels);
  if (count > labels.length) cell.append(createNote(`and ${count - labels.length} more`));
  cell.title = items.join("\n");
  setFill(cell, (MAX_CELL_SHADING * rating) / maxRating);
  return cell;
}

/** Draws the rating table, with the newest launch group in the top row. */
function renderGrid({ grid, purchase_boundaries, launch_boundaries }) {
  const maxRating = Math.max(...grid.flat().map((cell) => cell.rating));
  const launchLabels = formatGroupLabels(launch_boundaries);
  const columnLabels = ["", ...formatGroupLabels(purchase_boundaries).map((label) => `Bought ${label}`)];
  const headerRow = createElement("tr", "", ...columnLabels.map((label) => createElement("th", "", label)));
  const rows = grid.map((cells, launchGroup) => {
    const rowHeader = createElement("th", "", `Launched ${launchLabels[launchGroup]}`);
    return createElement("tr", "", rowHeader, ...cells.map((cell) => createGridCell(cell, maxRating)));
  });
  const table = getElement("grid");
  table.classList.toggle("wide", purchase_boundaries.length > MAX_NARROW_GRID_BOUNDARIES);
  table.replaceChildren(headerRow, ...rows.reverse());
}

function renderProfile(profile) {
  const titles = new Map(profile.titles);
  const description = profile.purchases
    ? `has bought ${profile.purchases} different items.`
    : "has bought nothing, and gets a stranger's list.";
  getElement("profile-note").replaceChildren(createLabel(createText(selectedUserId), ` ${description}`));
  getElement("profile").hidden = false;
  renderGrid(profile);
  renderRows("their-list", profile.list.items, {
    createCells: (item, index) => {
      const label = createItemLabel(item);
      if (item.because && item.because !== item.item_id) {
        label.append(createNote(createText(`after ${titles.get(item.because) ?? item.because}`)));
      }
      return [createElement("small", "rank", index + 1), label, createReasonTag(item.reason)];
    },
    emptyText: "There is nothing left to offer.",
    maxRows: MAX_PROFILE_ROWS,
  });
  const maxSimilarity = profile.neighbours[0]?.[1];
  renderRows("neighbours", profile.neighbours, {
    createCells: ([userId, similarity]) => [
      createUserButton(userId),
      createBar(similarity / maxSimilarity),
      createNumber(similarity.toFixed(2)),
    ],
    emptyText: "None.",
    maxRows: MAX_PROFILE_ROWS,
  });
}

// Polling and input

/** Returns the JSON body at `url`, or null for an error status. A 401 also shows the login form. */
async function fetchJson(url) {
  const token = sessionStorage.getItem(TOKEN_STORAGE_KEY);
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(url, { headers, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  const isUnauthorized = response.status === 401;
  getElement("login").hidden = !isUnauthorized;
  getElement("dashboard").hidden = isUnauthorized;
  if (isUnauthorized) renderStatus(token ? "Wrong token" : "Signed out", "amber");
  return response.ok ? response.json() : null;
}

async function refreshProfile() {
  const userId = selectedUserId;
  if (userId === null) return;
  const profile = await fetchJson(`dashboard/user?${new URLSearchParams({ id: userId })}`);
  // The selection may have changed during the request.
  if (profile && userId === selectedUserId) renderProfile(profile);
}

async function refreshDashboard() {
  try {
    const overview = await fetchJson("dashboard/overview");
    if (overview) {
      renderOverview(overview);
      selectedUserId ??= overview.lists[0]?.user_id ?? null;
    }
    await refreshProfile();
  } catch (error) {
    renderStatus("Cannot reach the server", "red");
    console.warn(error);
  }
}

function selectUser(userId) {
  selectedUserId = userId;
  getElement("user").value = userId;
  refreshDashboard();
}

getElement("lookup-form").addEventListener("submit", (event) => {
  event.preventDefault();
  selectUser(getElement("user").value);
});

getElement("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // Tokens are printable ASCII, and fetch() throws on some other characters in a header.
  const token = getElement("token").value.replace(/[^!-~]/g, "");
  sessionStorage.setItem(TOKEN_STORAGE_KEY, token);
  refreshDashboard();
});

while (true) {
  if (!document.hidden) await refreshDashboard();
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
}
