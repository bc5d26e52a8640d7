// The review page. Its data arrives as scripts, which call listScenes and showScene: a page that is opened
// from a folder may not fetch files. Names are users' text, so they are only ever set as textContent.
"use strict";

const DOT_SIDE = 5; // screen pixels: a smaller object is drawn as a dot, which is far quicker than its outline
const element = (id) => document.getElementById(id);
const map = L.map("map", { crs: L.CRS.Simple, attributionControl: false, fadeAnimation: false, zoomSnap: 0.5 });
const hiddenClasses = new Set();
let scene = null;
let redrawIsDue = false;

function listScenes(scenes) {
  element("scene").replaceChildren(...scenes.map(({ id, name }) => new Option(name, id)));
  loadScene();
}

function loadScene() {
  const script = document.createElement("script");
  script.src = `scenes/${element("scene").value}/data.js`;
  script.onload = () => script.remove();
  document.body.append(script);
}

function showScene(data) {
  if (data.id !== element("scene").value) return; // another was chosen meanwhile
  map.eachLayer((layer) => layer.remove());
  scene = { ...data, detections: withBoxes(data.detections), labels: data.labels && withBoxes(data.labels) };
  const [left, top, right, bottom] = scene.window;
  const bounds = L.latLngBounds(map.unproject([left, top], scene.fullZoom), map.unproject([right, bottom], scene.fullZoom));
  const zooms = { bounds, tileSize: scene.tileSide, minZoom: -1, maxZoom: scene.fullZoom + 3 };
  map.setMinZoom(zooms.minZoom).setMaxZoom(zooms.maxZoom).fitBounds(bounds, { animate: false });
  L.tileLayer(`scenes/${scene.id}/{z}/{x}_{y}.jpg`, { ...zooms, minNativeZoom: 0, maxNativeZoom: scene.fullZoom }).addTo(map);
  new Outlines(zooms).addTo(map);
  element("labels-row").style.display = scene.labels ? "" : "none";
  element("classes-title").textContent = scene.labels ? "Found / labelled" : "Found";
  element("classes").replaceChildren(...scene.classes.map(classRow));
  updateCounts();
}

// `corners` has eight numbers for each object. This adds four: the box around it.
function withBoxes(objects) {
  const boxes = new Float32Array(4 * objects.classes.length);
  for (let i = 0; i < objects.classes.length; i++) {
    const [x0, y0, x1, y1, x2, y2, x3, y3] = objects.corners.slice(8 * i, 8 * i + 8);
    boxes.set([Math.min(x0, x1, x2, x3), Math.min(y0, y1, y2, y3), Math.max(x0, x1, x2, x3), Math.max(y0, y1, y2, y3)], 4 * i);
  }
  return { ...objects, boxes };
}

function classRow({ name, color }) {
  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const box = make("input", { type: "checkbox", checked: !hiddenClasses.has(name) });
  box.onchange = () => {
    hiddenClasses[box.checked ? "delete" : "add"](name);
    redrawSoon();
  };
  const swatch = make("span", { className: "swatch" });
  swatch.style.background = color;
  const row = make("label");
  row.append(box, swatch, make("span", { className: "name", textContent: name }), make("span", { className: "count" }));
  return row;
}

// Calls `visit` with the index of each object that the controls let through, and that reaches the window.
function eachShown(objects, [left, top, right, bottom], visit) {
  const ownThresholds = element("own-thresholds").checked;
  const least = scene.classes.map(({ name, threshold }) => {
    if (hiddenClasses.has(name)) return Infinity;
    return ownThresholds ? threshold : element("score").valueAsNumber;
  });
  const { boxes, classes, scores } = objects;
  for (let i = 0; i < classes.length; i++) {
    const reaches = boxes[4 * i] <= right && boxes[4 * i + 1] <= bottom && boxes[4 * i + 2] >= left && boxes[4 * i + 3] >= top;
    if (reaches && (scores ? scores[i] : 1) >= least[classes[i]]) visit(i);
  }
}

function updateCounts() {
  const count = (objects) => {
    const counts = scene.classes.map(() => 0);
    eachShown(objects, [-Infinity, -Infinity, Infinity, Infinity], (i) => counts[objects.classes[i]]++);
    return counts;
  };
  const columns = [scene.detections, scene.labels].filter(Boolean).map(count);
  element("classes").querySelectorAll(".count").forEach((cell, label) => {
    cell.textContent = columns.map((counts) => counts[label].toLocaleString("en")).join(" / ");
  });
  element("score-text").textContent = element("own-thresholds").checked ? "by class" : element("score").value;
}

// One canvas for each tile, since an element for each of 100,000 objects would stall the page.
const Outlines = L.GridLayer.extend({
  createTile(place) {
    const canvas = Object.assign(document.createElement("canvas"), { width: scene.tileSide, height: scene.tileSide, place });
    drawTile(canvas);
    return canvas;
  },
});

function drawTile(canvas) {
  const pen = canvas.getContext("2d");
  pen.clearRect(0, 0, canvas.width, canvas.height);
  if (scene.labels && element("show-labels").checked) drawObjects(pen, canvas.place, scene.labels, true);
  if (element("show-detections").checked) drawObjects(pen, canvas.place, scene.detections, false);
}

function drawObjects(pen, place, objects, areLabels) {
  const zoom = 2 ** (place.z - scene.fullZoom);
  const span = scene.tileSide / zoom;
  const [left, top] = [place.x * span, place.y * span];
  const byClass = scene.classes.map(() => []);
  eachShown(objects, [left, top, left + span, top + span], (i) => byClass[objects.classes[i]].push(i));
  const { boxes, corners } = objects;
  pen.lineWidth = 1.5;
  pen.setLineDash(areLabels ? [4, 4] : []);
  byClass.forEach((indices, label) => {
    pen.strokeStyle = pen.fillStyle = areLabels ? "white" : scene.classes[label].color;
    for (const i of indices) {
      if (Math.max(boxes[4 * i + 2] - boxes[4 * i], boxes[4 * i + 3] - boxes[4 * i + 1]) * zoom < DOT_SIDE) {
        pen.fillRect(Math.round((boxes[4 * i] - left) * zoom), Math.round((boxes[4 * i + 1] - top) * zoom), 2, 2);
        continue;
      }
      pen.beginPath();
      for (let k = 8 * i; k < 8 * i + 8; k += 2) pen.lineTo((corners[k] - left) * zoom, (corners[k + 1] - top) * zoom);
      pen.closePath();
      pen.stroke();
    }
  });
}

// At most once a frame, however fast the slider moves.
function redrawSoon() {
  if (redrawIsDue) return;
  redrawIsDue = true;
  requestAnimationFrame(() => {
    redrawIsDue = false;
    element("map").querySelectorAll("canvas").forEach(drawTile);
    updateCounts();
  });
}

map.on("click", ({ latlng }) => {
  const { x, y } = map.project(latlng, scene.fullZoom);
  const note = document.createElement("div");
  for (const objects of [scene.detections, scene.labels].filter(Boolean)) {
    eachShown(objects, [x, y, x, y], (i) => {
      const name = scene.classes[objects.classes[i]].name;
      const text = objects.scores ? `${name}: ${objects.scores[i].toFixed(2)}` : `${name}: label`;
      note.append(Object.assign(document.createElement("div"), { textContent: text }));
    });
  }
  if (note.hasChildNodes()) map.openPopup(note, latlng);
});
element("scene").onchange = loadScene;
element("score").oninput = () => {
  element("own-thresholds").checked = false;
  redrawSoon();
};
for (const id of ["own-thresholds", "show-detections", "show-labels"]) element(id).onchange = redrawSoon;
