// The tools, prompts and resources that the conformance suite asks of a server, written for no era in
// particular. legacy.cjs and modern.cjs serve them, each giving `run` a `call` with:
//
//   capabilities            what the client declared
//   ask({key: request})     puts questions to the client, together, and resolves to {key: answer}
//   log(text), progress(done, total), listChanged("tools" | "prompts")
//
// A tool with `task` may or must run as one. Its `prepare` runs first, and adds to the arguments.
const { setTimeout: sleep } = require("node:timers/promises");

const PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==";
const WAV = "UklGRiQAAABXQVZFZm10IBAAAAABAAEAQB8AAEAfAAABAAgAZGF0YQAAAAA=";

const string = { type: "string" };
const object = (properties = {}) => ({ type: "object", properties });

const text = (text) => ({ type: "text", text });
const image = { type: "image", mimeType: "image/png", data: PNG };
const embedded = (uri) => ({ type: "resource", resource: { uri, mimeType: "text/plain", text: "Embedded." } });
const says = (words) => ({ content: [text(words)] });
const fails = (words) => ({ ...says(words), isError: true });
const messages = (...blocks) => ({ messages: blocks.map((content) => ({ role: "user", content })) });

const form = (message, properties) => ({
  method: "elicitation/create",
  params: { message, requestedSchema: object(properties) },
});
const sample = (prompt) => ({
  method: "sampling/createMessage",
  params: { messages: [{ role: "user", content: text(prompt) }], maxTokens: 100 },
});
const roots = { method: "roots/list", params: {} };
const askName = form("What is your name?", { name: string });
const askConsent = form("Go ahead?", { ok: { type: "boolean" } });
const titled = (...values) => values.map((value) => ({ const: value, title: value.toUpperCase() }));

const returns = (...content) => ({ run: () => ({ content }) });

// A tool that asks each round of questions in turn, and reports all the answers.
const asks = (...rounds) => ({
  async run(_, call) {
    const answers = {};
    for (const round of rounds) Object.assign(answers, await call.ask(round));
    return says(`state-ok: ${JSON.stringify(answers)}`);
  },
});

const logs = {
  async run(_, call) {
    for (const line of ["Tool execution started", "Tool processing data", "Tool execution completed"]) {
      await call.log(line);
      await sleep(50);
    }
    return says("Logged three lines.");
  },
};

// A tool that adds an entry to a list, or takes it out again.
const toggles = (kind, entry) => ({
  async run(_, call) {
    const list = { tools, prompts }[kind];
    if (list.toggled) delete list.toggled;
    else list.toggled = entry;
    await call.listChanged(kind);
    return says(`Changed the ${kind}.`);
  },
});

const tools = {
  test_simple_text: returns(text("This is a simple text response for testing.")),
  test_image_content: returns(image),
  test_audio_content: returns({ type: "audio", mimeType: "audio/wav", data: WAV }),
  test_embedded_resource: returns(embedded("test://embedded-resource")),
  test_multiple_content_types: returns(text("Three kinds:"), image, embedded("test://mixed-content-resource")),
  test_error_handling: { run: () => fails("This tool always fails.") },
  test_tool_with_logging: logs,
  test_logging_tool: logs,
  test_tool_with_progress: {
    async run(_, call) {
      for (const done of [0, 50, 100]) {
        await call.progress(done, 100);
        await sleep(50);
      }
      return says("Done.");
    },
  },
  test_trigger_tool_change: toggles("tools", returns(text("Here for now."))),
  test_trigger_prompt_change: toggles("prompts", { run: () => messages(text("Here for now.")) }),
  test_header_argument: {
    input: object({ region: { ...string, "x-mcp-header": "Region" } }),
    run: ({ region }) => says(`Region: ${region}`),
  },
  json_schema_2020_12_tool: {
    ...returns(text("Accepted.")),
    input: {
      $schema: "https://json-schema.org/draft/2020-12/schema",
      $defs: { address: { $anchor: "addressDef", ...object({ street: string, city: string }) } },
      ...object({ address: { $ref: "#/$defs/address" }, contactMethod: string, phone: string, email: string }),
      allOf: [{ anyOf: [{ required: ["phone"] }, { required: ["email"] }] }],
      if: { properties: { contactMethod: { const: "phone" } }, required: ["contactMethod"] },
      then: { required: ["phone"] },
      else: { required: ["email"] },
      additionalProperties: false,
    },
  },

  test_sampling: {
    input: object({ prompt: string }),
    run: ({ prompt }, call) => asks({ reply: sample(prompt) }).run({}, call),
  },
  test_elicitation: {
    input: object({ message: string }),
    run: ({ message }, call) => asks({ user: form(message, { username: string, email: string }) }).run({}, call),
  },
  test_elicitation_sep1034_defaults: asks({
    profile: form("Check your profile.", {
      name: { ...string, default: "John Doe" },
      age: { type: "integer", default: 30 },
      score: { type: "number", default: 95.5 },
      status: { ...string, enum: ["active", "inactive", "pending"], default: "active" },
      verified: { type: "boolean", default: true },
    }),
  }),
  test_elicitation_sep1330_enums: asks({
    choices: form("Choose.", {
      untitledSingle: { ...string, enum: ["option1", "option2", "option3"] },
      titledSingle: { ...string, oneOf: titled("value1", "value2", "value3") },
      legacyEnum: { ...string, enum: ["opt1", "opt2", "opt3"], enumNames: ["One", "Two", "Three"] },
      untitledMulti: { type: "array", items: { ...string, enum: ["option1", "option2", "option3"] } },
      titledMulti: { type: "array", items: { anyOf: titled("value1", "value2", "value3") } },
    }),
  }),
  test_missing_capability: asks({ reply: sample("Say anything.") }),
  test_streaming_elicitation: asks({ user_name: askName }),
  test_input_required_result_elicitation: asks({ user_name: askName }),
  test_input_required_result_sampling: asks({ capital_question: sample("What is the capital of France?") }),
  test_input_required_result_list_roots: asks({ client_roots: roots }),
  test_input_required_result_request_state: asks({ confirm: askConsent }),
  test_input_required_result_tampered_state: asks({ confirm: askConsent }),
  test_input_required_result_multiple_inputs: asks({
    user_name: askName,
    greeting: sample("Greet me."),
    client_roots: roots,
  }),
  test_input_required_result_multi_round: asks({ step1: askName }, { step2: form("Colour?", { color: string }) }),
  test_input_required_result_capabilities: {
    run: (_, call) => asks({ name: call.capabilities.elicitation ? askName : sample("Pick a name.") }).run({}, call),
  },

  greet: { input: object({ name: string }), run: ({ name }) => says(`Hello, ${name}!`) },
  slow_compute: {
    task: "optional",
    input: object({ seconds: { type: "number" }, label: string }),
    run: ({ seconds = 0 }) => sleep(seconds * 1000, says(`Took ${seconds} s.`)),
  },
  failing_job: { task: "required", run: () => sleep(200, fails("The job failed.")) },
  protocol_error_job: { task: "optional", run: () => Promise.reject(new Error("The job crashed.")) },
  confirm_delete: { task: "optional", ...asks({ confirm: form("Delete it?", { confirm: { type: "boolean" } }) }) },
  multi_input: { task: "optional", ...asks({ name: askName, confirm: askConsent }) },
  test_tool_with_task: {
    task: "required",
    prepare: (call) => call.ask({ user_name: askName }),
    run: ({ user_name }) => says(`Hello, ${user_name.content.name}!`),
  },
};

const prompts = {
  test_simple_prompt: { run: () => messages(text("This is a simple prompt for testing.")) },
  test_prompt_with_image: { run: () => messages(image, text("Describe the image.")) },
  test_prompt_with_arguments: {
    arguments: ["arg1", "arg2"],
    run: ({ arg1, arg2 }) => messages(text(`Prompt with arguments: arg1='${arg1}', arg2='${arg2}'`)),
  },
  test_prompt_with_embedded_resource: {
    arguments: ["resourceUri"],
    run: ({ resourceUri }) => messages(embedded(resourceUri), text("Summarise the resource.")),
  },
  test_input_required_result_prompt: {
    async run(_, call) {
      const answers = await call.ask({ user_context: form("Which context?", { context: string }) });
      return messages(text(JSON.stringify(answers)));
    },
  },
};

const resources = {
  "test://static-text": { mimeType: "text/plain", text: "This is the content of the static text resource." },
  "test://static-binary": { mimeType: "image/png", blob: PNG },
  "test://watched-resource": { mimeType: "text/plain", text: "Never changes." },
};

// The requests that ask nothing of the client, by method.
const listings = {
  "prompts/list": () => ({
    prompts: Object.entries(prompts).map(([name, prompt]) => ({
      name,
      description: name,
      arguments: prompt.arguments?.map((name) => ({ name, required: true })),
    })),
  }),
  "resources/list": () => ({
    resources: Object.entries(resources).map(([uri, { mimeType }]) => ({ uri, name: uri, description: uri, mimeType })),
  }),
  "resources/templates/list": () => ({
    resourceTemplates: [{ uriTemplate: "test://template/{id}/data", name: "data" }],
  }),
  "completion/complete": ({ params }) => ({
    completion: { values: ["paris", "park", "party"].filter((value) => value.startsWith(params.argument.value)) },
  }),
};

// The result of resources/read, or undefined: the eras refuse an unknown resource differently.
function read(uri) {
  const id = uri.match(/^test:\/\/template\/(.+)\/data$/)?.[1];
  const found = id ? { mimeType: "application/json", text: JSON.stringify({ id }) } : resources[uri];
  return found && { contents: [{ uri, ...found }] };
}

// Resolves to an object with the same keys, and what `work` made of each value.
async function mapValues(entries, work) {
  return Object.fromEntries(await Promise.all(Object.entries(entries).map(async ([k, v]) => [k, await work(v)])));
}

module.exports = { tools, prompts, listings, read, fails, object, mapValues };
