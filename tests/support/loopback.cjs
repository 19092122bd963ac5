// Preloaded into Node servers, some of which listen on every interface and have no option against it.
// Binds them to a free port on 127.0.0.1 instead, and prints the address.
const { Server } = require("node:net");

const listen = Server.prototype.listen;
Server.prototype.listen = function (...args) {
  this.once("listening", () => console.log(`listening on http://127.0.0.1:${this.address().port}`));
  return listen.call(this, 0, "127.0.0.1", ...args.filter((arg) => typeof arg === "function"));
};
