// The catalog on the TypeScript SDK 1.x: sessions, server-initiated requests and 2025-11-25 tasks.
const { randomUUID } = require("node:crypto");
const http = require("node:http");
const { InMemoryTaskMessageQueue, InMemoryTaskStore } = require("@modelcontextprotocol/sdk/experimental/tasks");
const { Server } = require("@modelcontextprotocol/sdk/server/index.js");
const { StreamableHTTPServerTransport } = require("@modelcontextprotocol/sdk/server/streamableHttp.js");
const types = require("@modelcontextprotocol/sdk/types.js");
const { tools, prompts, listings, read, fails, object, mapValues } = require("./catalog.cjs");

const { McpError, ErrorCode } = types;
const RESOURCE_NOT_FOUND = -32002;
const sessions = new Map();

function refuse(code, message, data) {
  throw new McpError(code, message, data);
}

function callFor(server, extra, relatedTask) {
  const progressToken = extra._meta?.progressToken;
  const notify = (method, params) => extra.sendNotification({ method: `notifications/${method}`, params });
  return {
    capabilities: server.getClientCapabilities(),
    ask: (requests) => mapValues(requests, (request) => extra.sendRequest(request, types.ResultSchema, { relatedTask })),
    log: (data) => notify("message", { level: "info", data }),
    progress: (progress, total) => progressToken !== undefined && notify("progress", { progressToken, progress, total }),
    listChanged(kind) {
      for (const session of sessions.values()) {
        session.server.notification({ method: `notifications/${kind}/list_changed` });
      }
    },
  };
}

async function runTask(tool, args, server, extra, taskId) {
  const store = extra.taskStore;
  const call = callFor(server, extra, { taskId });
  async function ask(requests) {
    const answers = await call.ask(requests);
    await store.updateTaskStatus(taskId, "working");
    return answers;
  }
  try {
    const result = await tool.run(args, { ...call, ask });
    await store.storeTaskResult(taskId, result.isError ? "failed" : "completed", result);
  } catch (error) {
    // A task that was cancelled meanwhile takes no further status.
    await store.updateTaskStatus(taskId, "failed", error.message).catch(() => {});
  }
}

async function callTool(server, { params }, extra) {
  const tool = tools[params.name] ?? refuse(ErrorCode.InvalidParams, `No tool ${params.name}`);
  if (params.task ? !tool.task : tool.task === "required") {
    refuse(ErrorCode.MethodNotFound, `${params.name} ${params.task ? "cannot" : "must"} run as a task`);
  }
  const call = callFor(server, extra);
  const args = { ...params.arguments, ...(await tool.prepare?.(call)) };
  if (params.task) {
    const task = await extra.taskStore.createTask({ ttl: 60_000, pollInterval: 100 });
    const created = { task: { ...task } };
    runTask(tool, args, server, extra, task.taskId);
    return created;
  }
  try {
    return await tool.run(args, call);
  } catch (error) {
    return fails(error.message);
  }
}

function build() {
  const capabilities = {
    tools: { listChanged: true },
    prompts: { listChanged: true },
    resources: { subscribe: true },
    completions: {},
    logging: {},
    tasks: { list: {}, cancel: {}, requests: { tools: { call: {} } } },
  };
  const server = new Server(
    { name: "legacy-fixture", version: "1" },
    { capabilities, taskStore: new InMemoryTaskStore(), taskMessageQueue: new InMemoryTaskMessageQueue() },
  );
  const handlers = {
    ...listings,
    "tools/list": () => ({
      tools: Object.entries(tools).map(([name, { input = object(), task }]) => ({
        name,
        description: name,
        inputSchema: input,
        execution: task && { taskSupport: task },
      })),
    }),
    "tools/call": (request, extra) => callTool(server, request, extra),
    "prompts/get": ({ params }, extra) => prompts[params.name].run(params.arguments, callFor(server, extra)),
    "resources/read": ({ params: { uri } }) => read(uri) ?? refuse(RESOURCE_NOT_FOUND, "No such resource", { uri }),
    "resources/subscribe": () => ({}),
    "resources/unsubscribe": () => ({}),
  };
  for (const schema of types.ClientRequestSchema.options) {
    const handler = handlers[schema.shape.method.value];
    if (handler) server.setRequestHandler(schema, handler);
  }
  return server;
}

async function open() {
  const server = build();
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    onsessioninitialized: (id) => sessions.set(id, { server, transport }),
    onsessionclosed: (id) => sessions.delete(id),
  });
  await server.connect(transport);
  return transport;
}

http
  .createServer(async (request, response) => {
    const id = request.headers["mcp-session-id"];
    const transport = id ? sessions.get(id)?.transport : await open();
    if (transport) await transport.handleRequest(request, response);
    else response.writeHead(404).end();
  })
  .listen(0, "127.0.0.1");
