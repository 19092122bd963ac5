"""The gateway as an authorization server for any MCP client, in front of one OpenID provider."""
