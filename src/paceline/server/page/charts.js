// Small line charts in SVG. A chart's caption gives its latest value in words.

export const POINTS = 60;
const HEIGHT = 110, LEFT = 34, TOP = 10, BOTTOM = 18;

function shape(name, attributes, text) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  if (text !== undefined) made.textContent = text;
  return made;
}

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value);
}

// Clears a figure, draws its axes, and returns the functions that place a point. The newest point is at the right.
function frame(figure, { caption, top, count, span, label = String }) {
  const width = figure.clientWidth;
  const svg = shape("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, height: HEIGHT, "aria-hidden": true });
  const x = (index) => LEFT + ((width - LEFT - 4) * (POINTS - count + index)) / (POINTS - 1);
  const y = (value) => TOP + (HEIGHT - TOP - BOTTOM) * (1 - value / top);
  for (const value of [0, top / 2, top]) {
    svg.append(shape("line", { class: "grid", x1: LEFT, x2: width, y1: y(value), y2: y(value) }));
    svg.append(shape("text", { x: LEFT - 5, y: y(value) + 4, "text-anchor": "end" }, label(value)));
  }
  svg.append(shape("text", { x: LEFT, y: HEIGHT - 2 }, span));
  svg.append(shape("text", { x: width, y: HEIGHT - 2, "text-anchor": "end" }, "now"));
  figure.querySelector("svg")?.remove();
  figure.querySelector("figcaption").after(svg);
  figure.querySelector("b").textContent = caption;
  return { svg, x, y };
}

// Draws a line through the values, with a gap wherever a value is null.
function line({ svg, x, y }, values, style) {
  const steps = values.map((value, index) => {
    if (value === null) return "";
    const point = `${x(index)} ${y(value)}`;
    return (values[index - 1] ?? null) === null ? `M${point}h0` : `L${point}`;
  });
  svg.append(shape("path", { class: style, d: steps.join("") }));
}

export function drawHistory(figure, values, { caption, span, least, label }) {
  const top = roundedUp(Math.max(least, ...values));
  line(frame(figure, { caption, top, count: values.length, span, label }), values, "line");
}

export function drawRounds(figure, rounds) {
  const last = rounds.at(-1);
  const caption = last
    ? `round ${last.number}: ${last.mode}, r ${last.rollback_ratio.toFixed(2)}, r* ${last.threshold.toFixed(2)}`
    : "none yet";
  const shown = rounds.slice(-POINTS);
  const axes = frame(figure, { caption, top: 1, count: shown.length, span: `${POINTS} rounds ago` });
  line(axes, shown.map((round) => round.threshold), "dashes");
  shown.forEach((round, index) => {
    const x = axes.x(index), y = axes.y(round.rollback_ratio);
    axes.svg.append(
      round.mode === "parallel"
        ? shape("circle", { class: "filled", cx: x, cy: y, r: 3 })
        : shape("path", { class: "hollow", d: `M${x} ${y - 4}l3.5 7h-7z` }),
    );
  });
}
