"""Where packages come from: mirrors, proxies, log-ins, downloads, and how uv and rattler are started."""
