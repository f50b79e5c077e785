"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

const VIEWS = {
  raw: [
    "Raw attention",
    "The weights with which each token mixes the others' values. They do not show which words the answer depends on: " +
      "other weights can give the same output, and past the first layer each position holds a mix of many words.",
  ],
  effective: [
    "Effective attention",
    "Raw attention less the part that cannot change the head's output. It is not a distribution, so it can be " +
      "negative, and it does not show how much the head matters or which words a position holds.",
  ],
  attribution: [
    "Attribution",
    "How strongly each token's vector after a layer responds to each input token, through all heads and layers " +
      "below. It does not show in which direction, or whether the answer depends on it.",
  ],
  alignment: [
    "Alignment",
    "Where in the source the model looks as it generates each token of the target. It is not a word alignment " +
      "that the model was taught, and much weight often rests on punctuation or the end token.",
  ],
  word_weights: [
    "Words",
    "How each turn's words are weighed as each token of the reply is generated. They sum to 1 in every turn, so they do " +
      "not show which turns count.",
  ],
  turn_weights: [
    "Turns",
    "How the turns are weighed as each token of the reply is generated; a word has its turn's weight. It does not show " +
      "which turns are used, since each one's vector also holds the later turns.",
  ],
  pair_alignment: [
    "Alignment",
    "Which tokens of the other text each token is compared with. It does not show what the comparison found.",
  ],
};
const POOLED = [
  "Word weights",
  "Each token's weight in the pooled vector. It does not show which way a word pushed the answer, and each position holds " +
    "its neighbours too.",
];
const HIGHLIGHTS = {
  word_weights: POOLED,
  pooling: POOLED,
  sentences: [
    "Sentence and word weights",
    "The bar is each sentence's weight in the document's vector. A word is shaded by its weight in the sentence, times " +
      "the root of the bar. Neither shows which way it pushed the answer.",
  ],
  copied: [
    "Copied words",
    "The fraction of each generated token's probability that came from copying the source. It is 1 for a word outside the " +
      "vocabulary. It does not show whether the word is used truthfully.",
  ],
};
const PARTS = { encoder: "Source to source", decoder: "Target to target", cross: "Target to source" };
const BLUE = [0, 84, 147], ORANGE = [184, 74, 0]; // above and below zero; safe for colour-blind readers
const LEVELS = 32767;

const state = { view: data.panels[0]?.view, part: data.panels[0]?.part, layer: 0, head: 0, query: 0 };

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children); // strings become text, never markup
  return made;
}

// Colours

/** `fraction` runs from -1 to 1. The root keeps small weights visible beside a large one. */
function colour(fraction) {
  const depth = Math.sqrt(Math.abs(fraction));
  return (fraction < 0 ? ORANGE : BLUE).map((channel) => Math.round(255 + (channel - 255) * depth));
}

function shade(token, fraction, value) {
  token.style.background = `rgb(${colour(fraction)})`;
  token.style.color = Math.abs(fraction) > 0.55 ? "#fff" : "";
  token.title = value.toFixed(3);
}

function scale(largest, signed) {
  const stops = Array.from({ length: 41 }, (_, at) => `rgb(${colour(signed ? at / 20 - 1 : at / 40)})`);
  const ramp = element("span", { className: "ramp" });
  ramp.style.background = `linear-gradient(to right, ${stops})`;
  return [signed ? (-largest).toFixed(2) : "0", ramp, largest.toFixed(2)];
}

// Matrices

const panel = () => data.panels.find((x) => x.view === state.view && x.part === state.part);
const matrix = () => panel().layers[state.layer].find((x) => x.head === null || x.head === state.head);
const keyPieces = () => panel().keys.flatMap((name) => data.tokens[name].pieces);

function levels(matrix) {
  matrix.decoded ??= new Int16Array(Uint8Array.from(atob(matrix.levels), (x) => x.charCodeAt(0)).buffer);
  return matrix.decoded;
}

/** A pixel for each entry. */
function heatmap(matrix, columns) {
  const values = levels(matrix);
  const canvas = element("canvas", { width: columns, height: values.length / columns });
  const image = new ImageData(canvas.width, canvas.height);
  values.forEach((level, at) => image.data.set([...colour(level / LEVELS), 255], 4 * at));
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// Tokens

/** Inline pieces in one paragraph, so that the browser orders and joins right-to-left text as it does any other. */
function strip({ pieces, starts_word, is_special, direction }) {
  const line = element("p", { className: "tokens", dir: direction });
  pieces.forEach((piece, at) => {
    if (at && starts_word[at]) line.append(" ");
    line.append(element("span", { className: is_special[at] ? "token special" : "token" }, piece));
    if (piece === "↵") line.append(element("br"));
  });
  return line;
}

const tokensIn = (container) => [...container.querySelectorAll(".token")];

/** Of a group, only the chosen one is a stop for Tab. */
function mark(group, chosen) {
  for (const item of group) {
    item.tabIndex = item === chosen ? 0 : -1;
    item.setAttribute("aria-selected", item === chosen);
  }
}

function makeChoosable(line, choose) {
  const tokens = tokensIn(line), forward = line.dir === "rtl" ? -1 : 1;
  tokens.forEach((token, at) => {
    token.setAttribute("role", "option");
    token.onfocus = token.onmouseenter = () => choose(at);
    token.onkeydown = (event) => {
      const steps = { ArrowRight: forward, ArrowLeft: -forward, ArrowDown: 1, ArrowUp: -1 };
      const next = { Home: 0, End: tokens.length - 1 }[event.key] ?? at + steps[event.key];
      if (Number.isNaN(next)) return;
      event.preventDefault();
      tokens[next]?.focus();
    };
  });
}

// The parts of the page, from the outermost choice to the innermost

function radios(name, labels) {
  byId(`${name}s`).append(
    ...Object.entries(labels).map(([value, label]) => {
      const onchange = () => { state[name] = value; showPanel(); };
      return element("label", {}, element("input", { type: "radio", name, value, onchange }), ` ${label}`);
    }),
  );
}

function showPanel() {
  const parts = data.panels.filter((x) => x.view === state.view).map((x) => x.part);
  if (!parts.includes(state.part)) state.part = parts.at(-1);
  for (const input of document.querySelectorAll("input")) {
    input.checked = input.value === state[input.name];
    input.disabled = input.name === "part" && !parts.includes(input.value);
  }
  byId("meaning").textContent = VIEWS[state.view][1];
  const queries = strip(data.tokens[panel().queries]);
  makeChoosable(queries, showQuery);
  byId("queries").replaceChildren(queries);
  byId("keys").replaceChildren(...panel().keys.map((name) => strip(data.tokens[name])));
  state.query = Math.min(state.query, tokensIn(queries).length - 1);
  drawOverview();
  showMatrix(Math.min(state.layer, panel().layers.length - 1), state.head);
}

function drawOverview() {
  const { layers } = panel(), columns = keyPieces().length, hasHeads = layers[0][0].head !== null;
  const heads = hasHeads ? [...Array(Math.max(...layers.flat().map((x) => x.head)) + 1).keys()] : [null];
  const size = `${Math.max(26, Math.min(72, 480 / Math.max(heads.length, layers.length * 0.8)))}px`;
  const cell = (layer, head) => {
    const shown = layers[layer].find((x) => x.head === head);
    if (!shown) return element("td", { title: "This head was removed" }, "–");
    const canvas = heatmap(shown, columns);
    canvas.style.width = canvas.style.height = size;
    const made = element("td", { onfocus: () => showMatrix(layer, head ?? state.head), onkeydown: moveInGrid }, canvas);
    made.setAttribute("aria-label", nameOf(layer, head));
    return made;
  };
  const header = (scope, text) => element("th", { scope }, text);
  byId("overview").replaceChildren(
    element("tr", {}, header("col", hasHeads ? "head" : ""), ...heads.map((head) => header("col", head ?? "all heads"))),
    ...layers.map((_, at) => element("tr", {}, header("row", `layer ${at}`), ...heads.map((head) => cell(at, head)))),
  );
}

const nameOf = (layer, head) => `Layer ${layer}` + (head === null ? "" : `, head ${head}`);
const cellsIn = (parent) => [...parent.querySelectorAll("td[aria-label]")];
const nearest = (items, distance) => items.reduce((best, x) => (distance(x) < distance(best) ? x : best));

function moveInGrid(event) {
  const cell = event.currentTarget, row = cell.parentElement, own = cellsIn(row), at = own.indexOf(cell);
  const under = (other) => {
    const cells = other ? cellsIn(other) : [];
    return cells.length ? nearest(cells, (x) => Math.abs(x.cellIndex - cell.cellIndex)) : cell;
  };
  const moves = {
    ArrowLeft: own[at - 1], ArrowRight: own[at + 1], Home: own[0], End: own.at(-1),
    ArrowUp: under(row.previousElementSibling), ArrowDown: under(row.nextElementSibling),
  };
  if (!(event.key in moves)) return;
  event.preventDefault();
  moves[event.key]?.focus();
}

function showMatrix(layer, head) {
  state.layer = layer;
  state.head = nearest(panel().layers[layer], (x) => Math.abs(x.head - head)).head ?? head;
  const shown = matrix(), name = nameOf(layer, shown.head), cells = cellsIn(byId("overview"));
  mark(cells, cells.find((cell) => cell.getAttribute("aria-label") === name));
  byId("chosen").textContent = state.part ? name : VIEWS[state.view][0];
  byId("note").textContent = shown.note;
  const signed = levels(shown).some((level) => level < 0);
  byId("scale").replaceChildren(...scale(shown.largest, signed), ". Each map is scaled to its own largest value.");
  showQuery(state.query);
}

function showQuery(query) {
  state.query = query;
  const shown = matrix(), pieces = keyPieces(), queries = tokensIn(byId("queries"));
  const row = [...levels(shown).subarray(query * pieces.length, (query + 1) * pieces.length)].map((x) => x / LEVELS);
  mark(queries, queries[query]);
  tokensIn(byId("keys")).forEach((token, at) => shade(token, row[at], row[at] * shown.largest));
  const most = [...row.keys()].filter((at) => row[at]).sort((a, b) => Math.abs(row[b]) - Math.abs(row[a])).slice(0, 5);
  const entries = most.flatMap((at, rank) => [
    rank ? ", " : " → ", element("bdi", {}, pieces[at]), ` ${(row[at] * shown.largest).toFixed(3)}`,
  ]);
  byId("readout").replaceChildren(element("b", {}, element("bdi", {}, queries[query].textContent)), ...entries);
  drawMap();
}

function drawMap() {
  const rows = data.tokens[panel().queries].pieces, columns = keyPieces(), canvas = byId("map"), margin = 84;
  const room = Math.min(byId("detail").clientWidth - 10, 760) - margin;
  const cell = Math.max(9, Math.min(24, Math.floor(room / Math.max(columns.length, rows.length))));
  const [width, height] = [columns, rows].map((labels) => labels.length * cell);
  Object.assign(canvas, { width: (margin + width) * devicePixelRatio, height: (margin + height) * devicePixelRatio });
  canvas.style.width = `${margin + width}px`;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.translate(margin, margin);
  Object.assign(pen, { imageSmoothingEnabled: false, textBaseline: "middle", strokeStyle: "#c9ced4" });
  pen.font = `${Math.min(13, cell)}px system-ui, sans-serif`;
  pen.drawImage(heatmap(matrix(), columns.length), 0, 0, width, height);
  pen.strokeRect(0.5, 0.5, width - 1, height - 1);
  pen.strokeStyle = "#15191e";
  pen.strokeRect(0.5, state.query * cell + 0.5, width - 1, cell - 1);
  pen.textAlign = "right";
  rows.forEach((label, at) => pen.fillText(label, -4, (at + 0.5) * cell, margin - 6));
  pen.rotate(-Math.PI / 2);
  pen.textAlign = "left";
  columns.forEach((label, at) => pen.fillText(label, 4, (at + 0.5) * cell, margin - 6));
  canvas.onmousemove = (event) => {
    const query = Math.floor((event.offsetY - margin) / cell);
    if (query >= 0 && query < rows.length && query !== state.query) showQuery(query);
  };
}

function showHighlight({ view, over, weights, sentences, bars }) {
  const depths = weights.map((weight, at) => weight * Math.sqrt(bars?.[at] ?? 1));
  const largest = view === "copied" ? 1 : Math.max(...depths) || 1;
  const stretch = (from, to) => {
    const { direction, ...columns } = data.tokens[over];
    const line = strip({ direction, ...Object.fromEntries(Object.entries(columns).map(([k, x]) => [k, x.slice(from, to)])) });
    tokensIn(line).forEach((token, at) => shade(token, depths[from + at] / largest, weights[from + at]));
    return line;
  };
  const sentence = (number) => {
    const from = sentences.indexOf(number), meter = element("meter", { max: Math.max(...bars), value: bars[from] });
    return [element("span", { className: "hint" }, meter, ` ${bars[from].toFixed(3)}`), stretch(from, sentences.lastIndexOf(number) + 1)];
  };
  const text = sentences ? element("div", { className: "strips" }, ...[...new Set(sentences)].flatMap(sentence)) : stretch(0);
  const [title, meaning] = HIGHLIGHTS[view], legend = element("p", { className: "hint" }, ...scale(largest, false));
  byId("highlights").append(element("section", {}, element("h2", {}, title), element("p", {}, meaning), text, legend));
}

function showMaps() {
  radios("view", Object.fromEntries(data.panels.map(({ view }) => [view, VIEWS[view][0]])));
  radios("part", PARTS);
  byId("parts").hidden = !data.tokens.written || !state.part;
  byId("views").hidden = data.panels.length === 1;
  byId("all-maps").hidden = !state.part;
  if (data.tokens.written) state.view = "alignment";
  state.query = Math.max(0, data.tokens[data.tokens.written ? "written" : data.panels[0].queries].is_special.indexOf(false));
  showPanel();
  addEventListener("resize", drawMap);
}

function showInfluence() {
  if (!data.influence) {
    byId("influence-meaning").textContent = "This model predicts only at masks, and the text has none.";
    return;
  }
  const { explains, scores, value, baseline, gap } = data.influence, labels = data.tokens.encoder ?? data.tokens.decoder;
  byId("influence-meaning").append(
    "Integrated gradients: how much each token raised (blue) or lowered (orange) ", element("bdi", { dir: "ltr" }, explains),
    ", against a text of padding. It does not show what would happen if one word were left out or changed.",
  );
  const line = strip(labels), tokens = tokensIn(line), largest = Math.max(...scores.map(Math.abs)) || 1;
  const choose = (at) => {
    mark(tokens, tokens[at]);
    const name = element("b", {}, element("bdi", {}, labels.pieces[at]));
    byId("influence-readout").replaceChildren(name, ` ${scores[at] > 0 ? "+" : ""}${scores[at].toFixed(3)}`);
  };
  tokens.forEach((token, at) => shade(token, scores[at] / largest, scores[at]));
  makeChoosable(line, choose);
  choose(nearest([...scores.keys()], (at) => -Math.abs(scores[at])));
  byId("influence-tokens").append(line);
  const isOfOneClass = /^the log-odds of “[^”]*”$/.test(explains);
  const chance = isOfOneClass ? `, a probability of ${(1 / (1 + Math.exp(-value))).toFixed(3)}` : "";
  const isRough = Math.abs(gap) > 0.1 * Math.abs(value - baseline);
  byId("influence-sum").append(
    ...scale(largest, true),
    `. This text gives ${value.toFixed(2)}${chance}, and padding ${baseline.toFixed(2)}. The scores add up to the difference ` +
      `within ${Math.abs(gap).toFixed(2)}` + (isRough ? ", so they are rough: ask for more steps." : "."),
  );
  byId("influence-sum").classList.toggle("notice", isRough);
}

function showSurvey() {
  byId("survey").hidden = !data.plots.length;
  for (const { title, claim, finding, limit, png } of data.plots) {
    const image = element("img", { src: `data:image/png;base64,${png}`, alt: `${title}. ${finding}` });
    const words = [element("p", {}, claim), element("p", {}, element("b", {}, "Here: "), finding)];
    const caption = element("figcaption", {}, ...words, element("p", { className: "hint" }, limit));
    byId("plots").append(element("figure", {}, element("h3", {}, title), image, caption));
  }
}

byId("title").textContent = data.title;
if (data.left_out) {
  byId("cut").hidden = false;
  byId("cut").textContent =
    `The text was cut: ${data.left_out.toLocaleString("en")} of its tokens are left out. ` +
    "The model read only what is shown here, so its answer for the whole text may differ.";
}
data.highlights.forEach(showHighlight);
byId("maps").hidden = !data.panels.length;
if (data.panels.length) showMaps();
showInfluence();
showSurvey();
