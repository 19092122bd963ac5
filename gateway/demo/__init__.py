"""`eragate demo`: a small legacy server, a client of each era, and the gateway between them."""
