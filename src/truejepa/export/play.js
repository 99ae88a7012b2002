const MAX_STEPS = 60;
const STEP_MILLISECONDS = 80;

const canvas = document.getElementById("world");
const status = document.getElementById("status");
const embedded = (id) => Uint8Array.from(atob(document.getElementById(id).textContent), (c) => c.charCodeAt(0));
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const normal = () => Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
const mean = (values) => values.reduce((sum, value) => sum + value) / values.length;

const ort = await import(URL.createObjectURL(new Blob([embedded("script")], { type: "text/javascript" })));
// With the binary at hand the runtime fetches nothing, though it still wants an address for it.
Object.assign(ort.env.wasm, { numThreads: 1, wasmBinary: embedded("wasm"), wasmPaths: { wasm: "data:," } });
const encoder = await ort.InferenceSession.create(embedded("encoder"));
const cost = await ort.InferenceSession.create(embedded("cost"));

/** Swipe-dot's image, channels first, in [0, 1]. */
function render(position, distractors = Array.from({ length: task.distractors }, () => [Math.random(), Math.random()])) {
  const size = task.image_size;
  const image = new Float32Array(3 * size * size);
  for (let pixel = 0; pixel < size * size; pixel++) {
    const [x, y] = [(pixel % size) / (size - 1), Math.floor(pixel / size) / (size - 1)];
    const dot = (centre) => Math.exp(-((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / (2 * task.sigma ** 2));
    const agent = dot(position);
    const clutter = Math.max(0, ...distractors.map(dot));
    const brightest = Math.max(agent, clutter);
    image[pixel] = brightest;
    image[size * size + pixel] = 0.35 + 0.65 * agent - 0.35 * clutter * (1 - agent);
    image[2 * size * size + pixel] = 1 - 0.55 * brightest;
  }
  return image;
}

async function encode(image) {
  const view = new ort.Tensor(image, [1, 1, 3, task.image_size, task.image_size]);
  return (await encoder.run({ view })).tokens;
}

/** The cross-entropy method. A plan is its actions, laid end to end. */
async function improve(plan, now, goal) {
  let spread = plan.map(() => planner.initial_std);
  for (let iteration = 0; iteration < planner.iterations; iteration++) {
    const sample = () => plan.map((value, i) => clamp(value + spread[i] * normal(), -1, 1));
    const samples = Array.from({ length: planner.samples }, sample);
    const plans = new ort.Tensor(Float32Array.from(samples.flat()), [planner.samples, planner.horizon, 2]);
    const costs = (await cost.run({ now, goal, plans })).costs.data;
    const elites = [...samples.keys()].sort((a, b) => costs[a] - costs[b]).slice(0, planner.elites);
    const columns = plan.map((_, i) => elites.map((elite) => samples[elite][i]));
    plan = columns.map(mean);
    spread = columns.map((column, i) => Math.hypot(...column.map((v) => v - plan[i])) / Math.sqrt(column.length - 1));
  }
  return plan;
}

function show(image, path, goal) {
  const size = task.image_size;
  const pixels = new ImageData(size, size);
  pixels.data.forEach((_, i) => (pixels.data[i] = i % 4 === 3 ? 255 : 255 * image[(i % 4) * size * size + (i >> 2)]));
  const small = new OffscreenCanvas(size, size);
  small.getContext("2d").putImageData(pixels, 0, 0);
  const pen = Object.assign(canvas.getContext("2d"), { imageSmoothingEnabled: false, strokeStyle: "white", lineWidth: 2 });
  pen.drawImage(small, 0, 0, canvas.width, canvas.height);
  // The unit square runs from the centre of the first pixel to that of the last.
  const place = (point) => point.map((value) => ((value * (size - 1) + 0.5) / size) * canvas.width);
  pen.beginPath();
  path.forEach((point) => pen.lineTo(...place(point)));
  pen.stroke();
  if (goal) {
    pen.beginPath();
    pen.arc(...place(goal), task.tolerance * canvas.width, 0, 2 * Math.PI);
    pen.stroke();
  }
}

const world = { position: [0.25, 0.25], goal: null, render, encode };

async function goTo(goal) {
  world.goal = goal;
  const target = await encode(render(goal));
  const path = [world.position];
  let plan = Array(2 * planner.horizon).fill(0);
  // A later click takes over.
  while (world.goal === goal) {
    const image = render(world.position);
    const steps = path.length - 1;
    const arrived = Math.hypot(...goal.map((value, i) => value - world.position[i])) < task.tolerance;
    show(image, path, goal);
    status.textContent = arrived ? `Reached in ${steps} steps.` : steps < MAX_STEPS ? `Step ${steps}…` : `Gave up after ${steps} steps.`;
    if (arrived || steps === MAX_STEPS) return;
    const pause = new Promise((resolve) => setTimeout(resolve, STEP_MILLISECONDS));
    plan = await improve(plan, await encode(image), target);
    await pause;
    if (world.goal !== goal) return;
    world.position = world.position.map((value, i) => clamp(value + task.step_scale * plan[i], 0, 1));
    path.push(world.position);
    plan = [...plan.slice(2), 0, 0];
  }
}

canvas.addEventListener("click", (event) => {
  const shares = [event.offsetX / canvas.clientWidth, event.offsetY / canvas.clientHeight];
  goTo(shares.map((share) => clamp((share * task.image_size - 0.5) / (task.image_size - 1), 0, 1)));
});
show(render(world.position), [], null);
status.textContent = "Ready.";
// For the browser's console.
window.world = world;
