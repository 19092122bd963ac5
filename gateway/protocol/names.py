"""The names of methods and `_meta` keys, and the groups that they fall in."""

PROTOCOL_VERSION = "io.modelcontextprotocol/protocolVersion"
CLIENT_INFO = "io.modelcontextprotocol/clientInfo"
CLIENT_CAPABILITIES = "io.modelcontextprotocol/clientCapabilities"
LOG_LEVEL = "io.modelcontextprotocol/logLevel"
SERVER_INFO = "io.modelcontextprotocol/serverInfo"
SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"
RELATED_TASK = "io.modelcontextprotocol/related-task"
TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
PROGRESS_TOKEN = "progressToken"

DISCOVER = "server/discover"
LISTEN = "subscriptions/listen"
LIST_TOOLS = "tools/list"
CALL_TOOL = "tools/call"
GET_PROMPT = "prompts/get"
READ_RESOURCE = "resources/read"
COMPLETE = "completion/complete"
SET_LEVEL = "logging/setLevel"

ELICIT = "elicitation/create"
SAMPLE = "sampling/createMessage"
LIST_ROOTS = "roots/list"

ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
CANCELLED = "notifications/cancelled"
INITIALIZED = "notifications/initialized"
PROGRESS = "notifications/progress"
LOG = "notifications/message"
ROOTS_CHANGED = "notifications/roots/list_changed"
TOOLS_CHANGED = "notifications/tools/list_changed"
PROMPTS_CHANGED = "notifications/prompts/list_changed"
RESOURCES_CHANGED = "notifications/resources/list_changed"
RESOURCE_UPDATED = "notifications/resources/updated"
TASK_STATUS = "notifications/tasks/status"
ELICITATION_COMPLETE = "notifications/elicitation/complete"

LISTS = {
    LIST_TOOLS: ("tools", "name"),
    "prompts/list": ("prompts", "name"),
    "resources/list": ("resources", "uri"),
    "resources/templates/list": ("resourceTemplates", "uriTemplate"),
}
"""For each list: the field that holds its items, and the field that identifies an item."""

OUTDATES = {
    TOOLS_CHANGED: (LIST_TOOLS,),
    PROMPTS_CHANGED: ("prompts/list",),
    RESOURCES_CHANGED: ("resources/list", "resources/templates/list"),
    RESOURCE_UPDATED: (READ_RESOURCE,),
}
"""For each change notification: the methods whose results it outdates."""

TASK_METHODS = frozenset({"tasks/get", "tasks/update", "tasks/cancel"})
NAMED_BY = {CALL_TOOL: "name", GET_PROMPT: "name", READ_RESOURCE: "uri"} | dict.fromkeys(
    TASK_METHODS, "taskId"
)
"""The parameter that names a request's subject, and that `Mcp-Name` mirrors."""

MAY_ASK = frozenset({CALL_TOOL, GET_PROMPT, READ_RESOURCE})
CACHEABLE = frozenset({DISCOVER, READ_RESOURCE, *LISTS})
READ_ONLY = CACHEABLE | {GET_PROMPT, COMPLETE, SET_LEVEL, LISTEN, "ping", "tasks/get"}
LEGACY_ONLY = frozenset(
    {
        "initialize",
        "ping",
        SET_LEVEL,
        "resources/subscribe",
        "resources/unsubscribe",
        "tasks/list",
        "tasks/result",
    }
)
KNOWN_METHODS = READ_ONLY | MAY_ASK | TASK_METHODS | LEGACY_ONLY
RETRY_PARAMS = ("inputResponses", "requestState")

LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
SEVERITY = {level: rank for rank, level in enumerate(LOG_LEVELS)}
