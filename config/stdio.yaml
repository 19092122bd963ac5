# A stdio server, shared over HTTP. Each of its sessions is a process.
backends:
  files:
    command: [npx, -y, "@modelcontextprotocol/server-filesystem", .]
    env:
      NODE_ENV: production
      NO_COLOR: 1
    max_sessions: 8
    startup_timeout: 2m # npx downloads the package on the first run
    safe_to_repeat: ["read_*", "list_*"]
