# A replica behind a load balancer that ends TLS.
# Needs ERAGATE_SECRET (the same on every replica), STORE_URL and DOCS_KEY in the environment.
host: 0.0.0.0
port: 8080
admin_port: 9464 # metrics and the status page: keep it off the load balancer
public_url: https://mcp.example.com
allowed_origins: [https://app.example.com]
store: ${STORE_URL}
drain_delay: 5s
log:
  format: json

backends:
  docs:
    url: https://docs.internal.example.com/mcp
    headers:
      X-Api-Key: ${DOCS_KEY}
    safe_to_repeat: [search, "get_*"]
    cache:
      ttl: 5m
      scope: public # this server shows everyone the same lists
  tickets:
    url: https://tickets.internal.example.com/mcp
    forward_headers: [X-Tenant]
    sessions: sticky
    timeout: 60s

limits:
  max_request_size: 4MiB
  max_calls_per_caller: 200
  input_timeout: 5m
