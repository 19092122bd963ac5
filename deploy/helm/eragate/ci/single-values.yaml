config:
  backends:
    docs:
      url: http://docs.example.com/mcp
replicas: 1
store:
  enabled: false
