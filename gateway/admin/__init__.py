"""What the gateway shows its operator on the admin port."""
