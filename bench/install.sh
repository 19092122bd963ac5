#!/bin/sh
# Installs the proxies that the benchmark compares the gateway with, and Valkey, into .tools.
# Whatever cannot be had is left out, and the benchmark says that it skipped it. nginx comes from PATH.
cd "$(dirname "$0")/.." || exit
fastmcp=4.2.10 mcp_proxy=6.7.19
tools=$PWD/.tools/bench

tests/tools/install.sh valkey

if ! "$tools/fastmcp/bin/python" -c "import fastmcp; assert fastmcp.__version__ == '$fastmcp'" 2>/dev/null; then
    echo "Installing FastMCP $fastmcp"
    "${PYTHON:-python3}" -m venv --clear "$tools/fastmcp" &&
        "$tools/fastmcp/bin/pip" install -q --disable-pip-version-check "fastmcp==$fastmcp"
fi

if ! grep -qs "\"version\": \"$mcp_proxy\"" "$tools/mcp-proxy/node_modules/mcp-proxy/package.json"; then
    echo "Installing mcp-proxy $mcp_proxy"
    npm install --prefix "$tools/mcp-proxy" --ignore-scripts --loglevel error "mcp-proxy@$mcp_proxy"
fi
exit 0
