# Three servers on /mcp, each also on its own URL. docs/many-servers.md explains the settings.
backends:
  docs:
    url: http://127.0.0.1:3001/mcp
    max_calls: 50
    tools: {deny: ["delete_*"]}
  files:
    command: [npx, -y, "@modelcontextprotocol/server-filesystem", .]
    prefix: fs_
    tools: {allow: ["read_*", "list_*", search_files]}
  web:
    command: [npx, -y, "@playwright/mcp", --isolated, --headless]
    sessions: handles               # a browser for each conversation
    handles: {name: browser, idle: 15m}
    max_sessions: 8

limits:
  rate: 100/s

log:
  audit: true
