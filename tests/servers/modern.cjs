// The catalog on the TypeScript SDK 2.x, for 2026-07-28 only: `input_required` and the tasks extension.
const { randomBytes } = require("node:crypto");
const http = require("node:http");
const { toNodeHandler } = require("@modelcontextprotocol/node");
const sdk = require("@modelcontextprotocol/server");
const { InMemoryTaskStore, TasksExtension, declaresTasksExtension } = require("@modelcontextprotocol/server/ext/tasks");
const { tools, prompts, listings, read, object } = require("./catalog.cjs");

const states = sdk.createRequestStateCodec({ key: randomBytes(32) });
const tasks = new TasksExtension(new InMemoryTaskStore(), { defaultTtlMs: 60_000, defaultPollIntervalMs: 100 });

class Unanswered {
  constructor(requests) {
    this.requests = requests;
  }
}

// Runs `work` from its start in every round, with the answers so far, up to its first open question.
async function replay(context, work) {
  const { mcpReq: request } = context;
  const answers = { ...request.inputResponses, ...request.requestState() };
  const progressToken = request._meta?.progressToken;
  const call = {
    capabilities: request.envelope[sdk.CLIENT_CAPABILITIES_META_KEY],
    async ask(requests) {
      const open = Object.entries(requests).filter(([key]) => sdk.inputResponse(answers, key).kind === "missing");
      if (open.length) throw new Unanswered(Object.fromEntries(open));
      return Object.fromEntries(Object.keys(requests).map((key) => [key, answers[key]]));
    },
    log: (line) => request.log("info", line),
    progress: (progress, total) =>
      progressToken !== undefined &&
      request.notify({ method: "notifications/progress", params: { progressToken, progress, total } }),
    listChanged: (kind) => handler.notify[`${kind}Changed`](),
  };
  try {
    return await work(call);
  } catch (stop) {
    if (!(stop instanceof Unanswered)) throw stop;
    return sdk.inputRequired({ inputRequests: stop.requests, requestState: await states.mint(answers) });
  }
}

async function runTask(tool, args, task) {
  try {
    await task.complete(await tool.run(args, { ask: (requests) => task.requireInput(requests) }));
  } catch (error) {
    if (!task.signal.aborted) await task.fail({ code: sdk.INTERNAL_ERROR, message: error.message });
  }
}

async function callTool(tool, given, context, call) {
  const args = { ...given, ...(await tool.prepare?.(call)) };
  if (tool.task !== "required" && !(tool.task && declaresTasksExtension(context))) return tool.run(args, call);
  const created = await tasks.create(context);
  runTask(tool, args, tasks.store.handle(created.taskId));
  return created;
}

// Compiled once: the SDK builds a server for every request.
const schemas = new Map();
function schemaOf(tool) {
  if (!schemas.has(tool)) schemas.set(tool, sdk.fromJsonSchema(tool.input ?? object()));
  return schemas.get(tool);
}

function build() {
  const server = new sdk.McpServer(
    { name: "modern-fixture", version: "1" },
    {
      capabilities: { prompts: { listChanged: true }, resources: { subscribe: true }, completions: {}, logging: {} },
      extensions: [tasks],
      requestState: { verify: states.verify },
    },
  );
  for (const [name, tool] of Object.entries(tools)) {
    server.registerTool(name, { description: name, inputSchema: schemaOf(tool) }, (args, context) =>
      replay(context, (call) => callTool(tool, args, context, call)),
    );
  }
  const handlers = {
    ...listings,
    "prompts/get": ({ params }, context) => replay(context, (call) => prompts[params.name].run(params.arguments, call)),
    "resources/read": ({ params: { uri } }) => read(uri) ?? Promise.reject(new sdk.ResourceNotFoundError(uri)),
  };
  for (const [method, handle] of Object.entries(handlers)) server.server.setRequestHandler(method, handle);
  return server;
}

const handler = sdk.createMcpHandler(build, { legacy: "reject" });
http.createServer(toNodeHandler(handler)).listen(0, "127.0.0.1");
