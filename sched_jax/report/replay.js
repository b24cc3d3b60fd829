// Draws the frames that replay.py puts in the element's data. A canvas never reads text as markup.
"use strict";
(() => {
  const root = document.getElementById("replay");
  const { times, panels } = JSON.parse(root.dataset.replay);
  const WIDTH = 480, LEFT = 64, CELL = 22, GAP = 7, ROW = CELL + 5, SHARPNESS = 2, FRAME_MS = 120;
  const colour = (job) => (job < 0 ? "#fff" : `hsl(${(job * 137.5) % 360} 65% 72%)`);
  const add = (parent, tag, fields = {}) =>
    parent.appendChild(Object.assign(document.createElement(tag), fields));

  // Each rack starts a row. Its nodes follow each other, and wrap as words do.
  function layOut({ racks }) {
    const cells = [], tops = [];
    let y = 48;
    for (const nodes of racks) {
      let x = LEFT;
      tops.push(y);
      for (const gpus of nodes) {
        for (let gpu = 0; gpu < gpus; gpu++, x += CELL) {
          if (x > LEFT && x + CELL * (gpu ? 1 : gpus) > WIDTH) [x, y] = [LEFT, y + ROW];
          cells.push([x, y]);
        }
        x += GAP;
      }
      y += ROW;
    }
    return { cells, tops, bottom: y + 8 };
  }

  function draw({ panel, pen, canvas, cells, tops, bottom }, frame) {
    const write = (text, x, y, font = "12px", align = "left") => {
      Object.assign(pen, { fillStyle: "#111", font: `${font} sans-serif`, textAlign: align });
      pen.fillText(text, x, y, WIDTH);
    };
    const box = (fill, ...shape) => {
      Object.assign(pen, { fillStyle: fill, strokeStyle: "#999" });
      pen.fillRect(...shape);
      pen.strokeRect(...shape);
    };
    const tile = (job, x, y) => {
      box(colour(job), x, y, CELL, CELL);
      if (job >= 0) write(job, x + CELL / 2, y + 15, job < 1000 ? "10px" : "8px", "center");
    };
    const [running, waiting, ended] = frame.counts;
    const summary = `${running} running, ${waiting} waiting, ${ended} ended`;
    canvas.setAttribute("aria-label", `${panel.label}: ${summary}`);
    pen.fillStyle = "#fff";
    pen.fillRect(0, 0, WIDTH, canvas.height);
    write(panel.label, 0, 16, "bold 15px");
    write(summary, 0, 36);
    tops.forEach((y, rack) => write(`rack ${rack}`, 0, y + 15));
    const holders = frame.runs.flatMap(([job, gpus]) => Array(gpus).fill(job));
    cells.forEach((cell, gpu) => tile(holders[gpu], ...cell));
    (frame.shared ?? []).forEach(([gpu, taken]) => {
      const [x, y] = cells[gpu];
      box("#bbb", x, y + CELL * (1 - taken), CELL, CELL * taken);
      write(`${Math.round(100 * taken)}%`, x + CELL / 2, y + 15, "8px", "center");
    });

    ["NICs", "uplinks"].forEach((name, at) => {
      const [mean, most] = frame.loads.slice(2 * at), y = bottom + 20 * at;
      const length = (load) => 200 * Math.min(load / 2, 1);
      write(name, 0, y + 11);
      box("#fff", LEFT, y, length(2), 13);
      box("#f0b594", LEFT, y, length(most), 13);
      box("#D55E00", LEFT, y, length(mean), 13);
      write(`load: mean ${mean.toFixed(2)}, busiest ${most.toFixed(2)}`, LEFT + 208, y + 11);
    });
    write("queue", 0, bottom + 63);
    frame.queue.forEach(([job, gpus], at) => {
      const x = LEFT + (at % 8) * 52, y = bottom + 48 + Math.floor(at / 8) * ROW;
      tile(job, x, y);
      write(`×${gpus}`, x + CELL + 2, y + 15, "10px");
    });
  }

  const bar = add(root, "div"), stage = add(root, "div");
  const button = add(bar, "button", { textContent: "Play" });
  const slider = add(bar, "input", { type: "range", max: times.length - 1, ariaLabel: "Time" });
  const clock = add(bar, "output");
  Object.assign(root.style, { font: "14px sans-serif", color: "#111", background: "#fff" });
  Object.assign(bar.style, { display: "flex", gap: "1em", alignItems: "center", marginBottom: "1em" });
  Object.assign(stage.style, { display: "flex", gap: "1.5em", flexWrap: "wrap", alignItems: "start" });
  slider.style.flex = 1;
  button.style.width = clock.style.width = "5em";
  const views = panels.map((panel) => {
    const layout = layOut(panel), height = layout.bottom + 50 + 3 * ROW;
    const canvas = add(stage, "canvas", { width: SHARPNESS * WIDTH, height: SHARPNESS * height, role: "img" });
    Object.assign(canvas.style, { flex: "1 1 20em", minWidth: 0, maxWidth: `${WIDTH}px` });
    const pen = canvas.getContext("2d");
    pen.scale(SHARPNESS, SHARPNESS);
    return { panel, pen, canvas, ...layout };
  });

  function show(index) {
    const seconds = times[(slider.value = index)];
    clock.textContent = times.at(-1) < 3600 ? `${seconds} s` : `${(seconds / 3600).toFixed(2)} h`;
    views.forEach((view) => draw(view, view.panel.frames[index]));
  }

  let timer = null;
  const advance = () => show((slider.valueAsNumber + 1) % times.length);
  button.onclick = () => {
    timer = timer ? clearInterval(timer) : setInterval(advance, FRAME_MS);
    button.textContent = timer ? "Pause" : "Play";
  };
  slider.oninput = () => show(slider.valueAsNumber);
  // It opens where the most jobs are present, since the first frame is nearly empty.
  const present = panels[0].frames.map(({ counts }) => counts[0] + counts[1]);
  show(present.indexOf(Math.max(...present)));
})();
