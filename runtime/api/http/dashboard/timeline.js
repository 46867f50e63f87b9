// One column for each interval between two polls. The counters say how many flips fell in an
// interval, but not when, so such an interval is striped and no flip is given a moment.

const LANE = 58;
const RIBBON = { top: 8 + LANE + 4, height: 14 };
const LANES = {
  pp: { base: RIBBON.top - 4, height: -LANE },
  tp: { base: RIBBON.top + RIBBON.height + 4, height: LANE },
  flips: { base: 190, height: -32 },
};
const AXIS = 208;

const tokens = (interval, phase, kind) => interval.growth.sum("computed_tokens_total", { phase, kind });
const flipsIn = (interval) => interval.growth.sum("flips_total");

// The next of 1, 2, 5, 10, 20 and so on.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [1, 2, 5, 10].find((step) => step * power >= value) * power;
}

function describeInterval(interval) {
  const when = `${clock(interval.end)}, over ${duration(interval.end - interval.start)}`;
  if (interval.phase === "down") return `${when}: the server was not ready, or not reached`;
  const work = ["pp", "tp"].flatMap((phase) =>
    ["prefill", "decode"]
      .filter((kind) => tokens(interval, phase, kind))
      .map((kind) => `${plural(tokens(interval, phase, kind), `${kind} token`)} in ${phase}`),
  );
  return `${when}: ${[plural(flipsIn(interval), "flip"), ...work].join(", ")}; ended in ${interval.phase}`;
}

class TimelineView {
  #node = byId("timeline");
  #intervals = [];
  #span = 60;
  #chosen = null;
  #x = () => 0;

  constructor() {
    const choose = (interval) => {
      this.#chosen = interval;
      this.#draw();
    };
    this.#node.addEventListener("pointermove", (event) => {
      const x = event.clientX - this.#node.getBoundingClientRect().left;
      choose(this.#intervals.find((each) => this.#x(each.start) <= x && x < this.#x(each.end)));
    });
    this.#node.addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step) return;
      event.preventDefault();
      const index = this.#intervals.indexOf(this.#chosen);
      choose(index < 0 ? this.#intervals.at(-1) : (this.#intervals[index + step] ?? this.#chosen));
    });
    // The readout is announced only while someone steers it.
    this.#node.addEventListener("focus", () => byId("readout").setAttribute("aria-live", "polite"));
    this.#node.addEventListener("blur", () => byId("readout").removeAttribute("aria-live"));
    for (const type of ["pointerleave", "blur"]) this.#node.addEventListener(type, () => choose(null));
    new ResizeObserver(() => this.#draw()).observe(this.#node);
  }

  show(intervals, span) {
    [this.#intervals, this.#span] = [intervals, span];
    this.#draw();
  }

  #draw() {
    const [left, right] = [92, this.#node.clientWidth];
    const end = this.#intervals.at(-1)?.end ?? 0;
    this.#x = (time) => Math.max(left, right - ((end - time) / this.#span) * (right - left));
    const chosen = this.#intervals.includes(this.#chosen) ? this.#chosen : null;
    const ribbon = (each) => (each.flipped ? "both" : each.phase);
    byId("plot").replaceChildren(
      ...this.#axis(left, right),
      this.#bars("chosen", 0, (each) => each === chosen && [0, LANES.flips.base]),
      ...["pp", "tp"].flatMap((phase) =>
        this.#lane(LANES[phase], phase, "tok/s", {
          [`${phase} prefill`]: (each) => tokens(each, phase, "prefill"),
          [`${phase} decode`]: (each) => tokens(each, phase, "decode"),
        }),
      ),
      ...this.#lane(LANES.flips, "flips", "per s", { flips: flipsIn }),
      svg("text", { x: 0, y: RIBBON.top + 11 }, "phase"),
      ...["pp", "tp", "both", "down"].map((kind) =>
        this.#bars(`ribbon ${kind}`, 0, (each) => ribbon(each) === kind && [RIBBON.top, RIBBON.height]),
      ),
    );
    const flips = this.#intervals.reduce((sum, each) => sum + flipsIn(each), 0);
    const summary = `${plural(flips, "flip")} shown. Point at a column, or use the arrow keys, for its numbers.`;
    say("readout", chosen ? describeInterval(chosen) : summary);
  }

  #axis(left, right) {
    const parts = right - left < 400 ? 2 : this.#span === 60 ? 6 : 5;
    const ticks = Array.from({ length: parts + 1 }, (_, part) => {
      const x = Math.round(right - 1 - (part / parts) * (right - 1 - left)) + 0.5;
      const ago = (part / parts) * this.#span;
      const label = !part ? "now" : this.#span > 60 ? `−${ago / 60} min` : `−${ago} s`;
      return [
        svg("path", { class: "grid", d: `M${x} 8V${LANES.flips.base + 4}` }),
        svg("text", { x, y: AXIS, "text-anchor": part ? "middle" : "end" }, label),
      ];
    });
    return [
      ...ticks.flat(),
      svg("path", { class: "grid", d: `M${left} ${LANES.flips.base + 0.5}H${right}` }),
      svg("rect", { class: "track", x: left, y: RIBBON.top, width: Math.max(0, right - left), height: RIBBON.height }),
    ];
  }

  // Stacks the rates of some counts, on a scale of the lane's own.
  #lane({ base, height }, name, unit, counts) {
    const rates = Object.values(counts).map((count) => (each) => count(each) / (each.end - each.start));
    const below = (each, layer) => rates.slice(0, layer).reduce((sum, rate) => sum + rate(each), 0);
    const most = roundUp(Math.max(0, ...this.#intervals.map((each) => below(each, rates.length))));
    const middle = base + height / 2;
    return [
      svg("text", { class: `name ${name}`, x: 0, y: middle - 3 }, name),
      svg("text", { x: 0, y: middle + 12 }, `0–${most < 1000 ? most : `${most / 1000}k`} ${unit}`),
      ...Object.keys(counts).map((className, layer) =>
        this.#bars(className, 0.14, (each) => {
          const size = Math.sign(height) * Math.max(1, Math.abs((height * rates[layer](each)) / most));
          return rates[layer](each) > 0 && [base + (height * below(each, layer)) / most, size];
        }),
      ),
    ];
  }

  // One path, with a bar for each interval to which `extent` gives a start and a height.
  #bars(className, gap, extent) {
    const bars = this.#intervals.map((each) => {
      const [x, vertical] = [this.#x(each.start), extent(each)];
      const width = this.#x(each.end) - x;
      const filled = width > 6 ? width - Math.min(2, width * gap) : width;
      return vertical ? `M${x} ${vertical[0]}h${filled}v${vertical[1]}h${-filled}z` : "";
    });
    return svg("path", { class: className, d: bars.join("") });
  }
}
