// What /metrics says, and how its counters grew from each poll to the next.

const HISTORY_SECONDS = 900;

// Series by their line's name and labels. Names lack the prefix `flipserve_`.
class Readings extends Map {
  static parse(text) {
    const readings = new Readings();
    for (const [, key, name, pairs = "", value] of text.matchAll(/^flipserve_((\w+)(\{.*\})?) (\S+)$/gm)) {
      const labels = Object.fromEntries([...pairs.matchAll(/(\w+)="([^"]*)"/g)].map((m) => m.slice(1)));
      readings.set(key, { name, labels, value: Number(value) });
    }
    if (!readings.size) throw new Refused(200, "/metrics holds no metric of Flipserve's");
    return readings;
  }

  select(name, labels = {}) {
    const wanted = Object.entries(labels);
    return [...this.values()].filter(
      (each) => each.name === name && wanted.every(([label, value]) => each.labels[label] === value),
    );
  }

  sum(name, labels) {
    return this.select(name, labels).reduce((total, each) => total + each.value, 0);
  }

  get phase() {
    return this.sum("phase", { phase: "tp" }) ? "tp" : "pp";
  }

  // The counters that changed. Null if one fell, as it does only in a new server process.
  since(earlier) {
    const growth = new Readings();
    for (const [key, series] of this) {
      if (!/_(total|count|sum|bucket)$/.test(series.name)) continue;
      const value = series.value - (earlier.get(key)?.value ?? 0);
      if (value < 0) return null;
      if (value > 0) growth.set(key, { ...series, value });
    }
    return growth;
  }

  add(growth) {
    for (const [key, series] of growth) {
      this.set(key, { ...series, value: series.value + (this.get(key)?.value ?? 0) });
    }
    return this;
  }
}

class Timeline {
  // Each has `start`, `end`, `growth`, the `phase` at its end ("down" if that is not known), and
  // `flipped`. A flip changes the phase at once, but is counted only after its first step.
  intervals = [];
  latest = null;
  #time = null;
  #unbroken = false;

  // Returns the growth since the last readings, which is null if the server is a new process.
  record(readings, ready) {
    const growth = this.latest ? readings.since(this.latest) : new Readings();
    if (growth && this.#unbroken) this.#append(ready ? readings.phase : "down", growth);
    else this.#append("down", new Readings());
    this.latest = readings;
    this.#unbroken = true;
    return growth;
  }

  recordOutage() {
    this.#append("down", new Readings());
    this.#unbroken = false;
  }

  last(seconds) {
    return this.intervals.filter((each) => each.end > this.#time - seconds);
  }

  #append(phase, growth) {
    const start = this.#time;
    this.#time = now();
    const flipped = phase !== "down" && (growth.sum("flips_total") > 0 || phase !== this.latest.phase);
    if (start !== null) this.intervals.push({ start, end: this.#time, phase, flipped, growth });
    this.intervals = this.last(HISTORY_SECONDS);
  }
}

// The growth over some intervals, and the seconds in which it was watched.
function total(intervals) {
  const watched = intervals.filter((each) => each.phase !== "down" || each.growth.size);
  return {
    growth: watched.reduce((sum, each) => sum.add(each.growth), new Readings()),
    seconds: watched.reduce((sum, each) => sum + each.end - each.start, 0),
  };
}

// Each bucket's edges and own count. `latest` has the edges, since a growth omits what is zero.
function buckets(latest, counts, name) {
  const edges = new Set(latest.select(`${name}_bucket`).map((each) => each.labels.le));
  let [low, below] = [0, 0];
  return [...edges].map((le) => {
    const upTo = counts.sum(`${name}_bucket`, { le });
    const bucket = { low, high: le === "+Inf" ? low : Number(le), count: upTo - below };
    [low, below] = [bucket.high, upTo];
    return bucket;
  });
}

// Linear within a bucket, like Prometheus's `histogram_quantile`. Null if all are empty.
function quantile(histogram, share) {
  let rank = share * histogram.reduce((sum, each) => sum + each.count, 0);
  for (const { low, high, count } of histogram) {
    if (count && rank <= count) return low + ((high - low) * rank) / count;
    rank -= count;
  }
  return null;
}
