"""What the benchmark runs beside the gateway, each as a process of its own."""
